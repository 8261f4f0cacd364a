"""Writes models in the layout of a Triton repository."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from harness import make_model, node, tensor


def adder(amount: float, width: int | str = 3) -> onnx.ModelProto:
    ports = [tensor("x", ["n", width])], [tensor("y", ["n", width])]
    return make_model([node("Add", "x c", "y")], *ports, {"c": np.array([amount], np.float32)})


def write_model(
    folder: Path, config: str | None, files: Mapping[str, onnx.ModelProto | bytes | None]
) -> Path:
    """A file of None is an empty folder."""
    contents = {**files, **({} if config is None else {"config.pbtxt": config.encode()})}
    for name, content in contents.items():
        path = folder / name
        (path if content is None else path.parent).mkdir(parents=True, exist_ok=True)
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    return folder


def ports(dims: str = "[3]", output: str = "") -> str:
    """Three lines, for an adder."""
    return f"""max_batch_size: 8
        input {{ name: "x" data_type: TYPE_FP32 dims: {dims} }}
        output {{ name: "y" data_type: TYPE_FP32 dims: {dims} {output} }}
    """


def ensemble(*steps: tuple[str, int, str, str]) -> str:
    """Each step is an adder's name and version, and the tensors that it reads and writes."""
    lines = [
        f'{{ model_name: "{name}" model_version: {version} input_map {{ key: "x" value: "{x}" }}'
        f' output_map {{ key: "y" value: "{y}" }} }}'
        for name, version, x, y in steps
    ]
    return (
        ports() + 'platform: "ensemble" ensemble_scheduling { step [\n' + ",\n".join(lines) + "]}"
    )
