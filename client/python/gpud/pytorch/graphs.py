"""Edits of an exported ONNX graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx


def graphs_in(graph: Any) -> Iterator[Any]:
    """The graph, and the bodies of its branches and loops."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def rename(graph: Any, names: Mapping[str, str]) -> None:
    for part in graphs_in(graph):
        for value in (*part.input, *part.output, *part.initializer, *part.value_info):
            value.name = names.get(value.name, value.name)
        for node in part.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]


def name_ports(graph: Any, inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """Returns the new name of each value that had one of these names before."""
    moved = {name: f"{name}/inner" for name in (*inputs, *outputs)}
    rename(graph, moved | dict(zip([port.name for port in graph.input], inputs, strict=True)))
    for port, name in zip(graph.output, outputs, strict=True):
        graph.node.append(onnx.helper.make_node("Identity", [port.name], [name]))
        port.name = name
    return moved


def axes_of(port: Any) -> Any:
    return port.type.tensor_type.shape.dim


def trim_rank(port: Any, rank: int) -> None:
    """The exporter declares an LSTM's state with one more axis of size 1 than it computes."""
    axes = axes_of(port)
    while len(axes) > rank and axes[0].dim_value == 1:
        del axes[0]


def name_axes(graph: Any, symbols: set[str], name: str) -> None:
    for port in (*graph.input, *graph.output):
        for axis in axes_of(port):
            if axis.dim_param in symbols:
                axis.dim_param = name


def strip_notes(model: Any) -> None:
    """Drops what does not affect the result, such as paths and lines of the user's source."""
    for graph in graphs_in(model.graph):
        graph.ClearField("value_info")
        for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
            part.ClearField("metadata_props")
            part.ClearField("doc_string")
