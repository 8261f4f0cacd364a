"""Writes each fuzzer's first inputs to FOLDER/NAME/. Usage: seeds.py FOLDER"""

import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from harness import frames
from onnx_cases import find_cases

LARGEST_MODEL_BYTES = 4096
CANCEL, ALLOC_TENSOR, FREE_TENSOR, UPLOAD, DOWNLOAD = range(9, 14)
FIRST_REGION = 8192

# The first byte of an input of fuzz_frames.
WITH_MEMFD, IN_STEPS = 1, 2


def message(*values: int | bytes) -> bytes:
    """Fields that are numbered from 1."""
    return b"".join(frames.field(number, value) for number, value in enumerate(values, 1))


def device_tensor_calls() -> Iterator[bytes]:
    """Each starts by allocating the tensor 1, and may use the first region."""
    alloc = frames.frame(ALLOC_TENSOR, message(64), request_id=7)
    free = frames.frame(FREE_TENSOR, message(1))
    whole, by_region = message(1, 0, 64), message(1, 16, 32, 0, FIRST_REGION, 64)
    # Two rows of float32 in the first half of the tensor, and their answer in the second.
    x, y = message(1, bytes([4, 8]), 0, 32, 1), message(0, 32, 1, 32)
    yield alloc + frames.frame(UPLOAD, whole, bytes(64)) + frames.frame(DOWNLOAD, whole) + free
    yield alloc + frames.frame(UPLOAD, by_region) + frames.frame(DOWNLOAD, by_region) + free
    yield alloc + frames.frame(frames.INFER, message(1, x, y)) + frames.frame(CANCEL, message(1))
    yield alloc + frames.frame(FREE_TENSOR, message(0, 7))
    # Only one of these fits at a time.
    for timeout_us, no_wait in ((0, 1), (1000, 0), (0, 0)):
        yield alloc + frames.frame(ALLOC_TENSOR, message(16 << 20, timeout_us, no_wait)) * 2 + free


def frame_seeds() -> Iterator[bytes]:
    x = np.ones((2, 4), np.float32)
    opening = frames.frame(frames.OPEN_MODEL, frames.field(1, b"net"))
    calls = [frames.infer(x), frames.infer(x[:0]), frames.infer(x) * 20]
    calls += [frames.frame(frames.REPORT, frames.field(1, name)) for name in (b"status", b"models")]
    # Every command, with small numbers in its first fields.
    calls += [
        frames.frame(command, body, bytes(16))
        for command in range(2, 32)
        for body in (b"", message(1, 2, 3, 4))
    ]
    for call in calls:
        yield b"\0" + opening + call
    region = bytearray(frames.frame(frames.ADD_REGION, frames.field(1, 4096)))
    region[4] = 1  # It names a descriptor.
    removal = frames.frame(frames.REMOVE_REGION, message(FIRST_REGION))
    for call in (frames.infer(x), *device_tensor_calls()):
        for first in (WITH_MEMFD, WITH_MEMFD | IN_STEPS):
            yield bytes([first]) + region + opening + call + removal


def slot_seeds() -> Iterator[bytes]:
    for model in (0, 1, 2, 129, 130, 131):
        for length in (220, 700):
            yield bytes([model]) + bytes(length)


def onnx_seeds() -> Iterator[bytes]:
    """ONNX's own cases. In a second form, all inputs but the first are initializers."""
    for case in find_cases(Path(sys.argv[1]) / "cases"):
        model = onnx.load(case.model)
        forms = [model.SerializeToString()]
        names = {weight.name for weight in model.graph.initializer}
        ports = [port for port in model.graph.input if port.name not in names]
        if len(ports) > 1 and all(port.type.HasField("tensor_type") for port in ports):
            for i, port in enumerate(ports[1:], 1):
                weight = onnx.load_tensor(case.folder / "test_data_set_0" / f"input_{i}.pb")
                weight.name = port.name
                model.graph.initializer.append(weight)
            forms.append(model.SerializeToString())
        yield from (form for form in forms if len(form) <= LARGEST_MODEL_BYTES)


def saved(save: Callable[..., None], *arrays: Any, **named: Any) -> bytes:
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def tensor_seeds() -> Iterator[bytes]:
    x = np.arange(6).reshape(2, 3)
    for dtype in ("<f2", "<f4", ">f8", "i1", ">u2", "<i8", "?"):
        yield saved(np.save, x.astype(dtype))
    yield saved(np.save, np.asfortranarray(x))
    yield saved(np.save, np.float32(1))
    yield saved(np.savez, a=x, b=x[:0])
    yield saved(np.savez_compressed, a=x)
    texts = [
        "[[1, 2.5], [-3e2, NaN]]",
        '{"a": [true, false], "b": [[18446744073709551615]]}',
        '{"a": [1]}\n{"a": [2]}\n',
        '[{"a": 1}, {"a": Infinity}]',
        'x,"y z"\r\n1,2\r\n3,\r\n',
        "# note\n1;2,5\n-inf;nan\n",
        ",a\tb\n0\t1 2\n",
    ]
    for text in texts:
        yield text.encode()
    yield texts[0].encode("utf-16")
    yield texts[4].encode("utf-8-sig")


def array_seeds() -> Iterator[bytes]:
    arrays = ["[[1, 0], [0, 1]]", "[-2.5e3, NaN, -Infinity, 1]", "[true,false,1,0]"]
    for dtype in range(1, 17):
        for array in arrays:
            body = '{"inputs":[{"name":"\\"]","data":' + array + "}]}"
            yield bytes([dtype, 4]) + body.encode()


def config_seeds() -> Iterator[bytes]:
    """For the network of fuzz_config.c."""
    fp32 = "data_type: TYPE_FP32"
    ports = f'max_batch_size: 4 input {{ name: "x" {fp32} dims: [-1] }}'
    maps = 'input_map [{ key: "x" value: "x" }, { key: "s" value: "x" }] output_map { key: "t"'
    for rest in (
        'output { name: "y" dims: [2, 3] reshape { shape: 6 } label_filename: "labels" }',
        "version_policy < specific { versions: [1, 0x7] } >; name: 'a\\u00e9' \"\\101\" # note",
        "instance_group [{ gpus: [0] kind: KIND_GPU }] response_cache { enable: True }",
        "dynamic_batching { priority_levels: 2 default_priority_level: 1 "
        "priority_queue_policy { key: 1 value { timeout_action: DELAY } } }",
        'model_warmup { inputs { key: "x" value { dims: 3 input_data_file: "a" } } }',
        f'sequence_batching {{ state {{ input_name: "s" output_name: "t" {fp32} dims: -1 '
        f"initial_state {{ {fp32} dims: 2 zero_data: true }} }} }}",
        'sequence_batching { control_input { name: "s" control { fp32_false_true: [0, 1.f] } } }',
        f'output {{ name: "y" {fp32} dims: -1 }} '
        f'ensemble_scheduling {{ step {{ model_name: "net" {maps} value: "y" }} }} }}',
    ):
        yield f"{ports}\n{rest}".encode()


SEEDS = {
    "frames": frame_seeds,
    "slots": slot_seeds,
    "onnx": onnx_seeds,
    "tensors": tensor_seeds,
    "arrays": array_seeds,
    "config": config_seeds,
}

if __name__ == "__main__":
    for name, make in SEEDS.items():
        folder = Path(sys.argv[1]) / name
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(make()):
            (folder / str(number)).write_bytes(seed)
