"""A network whose every answer tells which weights made it, and callers that check that."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx

from harness import Model, make_model, node, tensor
from harness.library import Arrays

WIDTH = 8


def weights(mark: int) -> Arrays:
    """With these, the network gives (mark * x + mark) * mark. Any mixture gives something else."""
    eye, ones = np.eye(WIDTH, dtype=np.float32), np.ones(WIDTH, np.float32)
    return {"w": eye * mark, "b": ones * mark, "v": eye * mark}


def network(mark: int, shape: Sequence[int | str] = ("n", WIDTH)) -> onnx.ModelProto:
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "h"), node("MatMul", "h v", "y")]
    return make_model(nodes, [tensor("x", shape)], [tensor("y", shape)], weights(mark))


def ask(model: Model, shape: Sequence[int] = (1, WIDTH)) -> tuple[int, int]:
    """The version that answers, and its mark. Raises unless one mark explains the whole answer."""
    outputs, version = model.infer_with_version({"x": np.ones(shape, np.float32)})
    mark = round(float(outputs["y"].flat[0] / 2) ** 0.5)
    np.testing.assert_array_equal(outputs["y"], 2 * mark * mark)
    return version, mark


@contextlib.contextmanager
def callers(models: Sequence[Model], rows: Sequence[int]) -> Iterator[set[tuple[int, int]]]:
    """Keeps a thread calling for each model and size. Yields what ask() has returned so far."""
    seen: set[tuple[int, int]] = set()
    done = threading.Event()

    def call(model: Model, count: int) -> None:
        last = 0
        while not done.is_set():
            version, mark = ask(model, (count, WIDTH))
            assert version >= last
            last = version
            seen.add((version, mark))

    with ThreadPoolExecutor(len(models) * len(rows)) as pool:
        threads = [pool.submit(call, model, count) for model in models for count in rows]
        try:
            yield seen
        finally:
            done.set()
        for thread in threads:
            thread.result()
