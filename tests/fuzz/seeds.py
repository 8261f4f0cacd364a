"""Writes each fuzzer's first inputs to FOLDER/NAME/, and fuzz_oip's models to FOLDER/models/.

Usage: seeds.py FOLDER
"""

import io
import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from harness import frames, make_model, node, tensor
from harness.frames import message
from harness.programs import ROOT
from oip_seeds import oip_seeds, write_models
from onnx_cases import find_cases

LARGEST_MODEL_BYTES = 4096
CANCEL, ALLOC_TENSOR, FREE_TENSOR, UPLOAD, DOWNLOAD = range(9, 14)
LOAD, PUSH_WEIGHTS, UNLOAD, SNAPSHOT, PROFILE = range(14, 19)
WIDE_INPUTS = 20
FIRST_REGION = 8192

# The first byte of an input of fuzz_frames.
WITH_MEMFD, AS_ADMIN, IN_STEPS = 1, 2, 4

# An input of fuzz_slots starts with a model, a placement, a call's flags and its copied steps.
DOUBLER, SEQUENCES, LOOKUP, WIDE = range(4)
DEVICE_INPUTS, DEVICE_OUTPUTS, LARGE_INPUT = 1, 2, 4
SLOT_RETRIED, SLOT_SEEDED, SLOT_ALLOC_TENSOR, SLOT_FREE_TENSOR = 1, 2, 4, 8
SLOT_STREAMED, SLOT_HASHED = 16, 32


def wide_model() -> bytes:
    """It has many inputs, one of them of strings, and gives a random number and a string."""
    names = [f"x{i}" for i in range(WIDE_INPUTS - 1)]
    labels = {"keys_strings": ["a", "b"], "values_strings": ["yes", "no"]}
    nodes = [node("Sum", " ".join(names), "sum"), node("RandomUniformLike", "sum", "noise")]
    nodes += [node("Add", "sum noise", "y")]
    nodes += [node("LabelEncoder", "word", "label", domain="ai.onnx.ml", **labels)]
    word, label = (tensor(name, ["n"], object) for name in ("word", "label"))
    inputs = [*(tensor(name, ["n"]) for name in names), word]
    return bytes(make_model(nodes, inputs, [tensor("y", ["n"]), label]).SerializeToString())


def model_changes() -> Iterator[bytes]:
    """Each follows an OpenModel of "net", so the next model that is opened has the handle 2."""
    x = np.ones((2, 4), np.float32)
    settings = message(b"fp16", 8, 100, 2, 3, b"x=2x4", 1 << 20, 1)
    weight = message(b"w", message(1, bytes([2]), 0, 4))
    push = frames.frame(PUSH_WEIGHTS, message(b"net", settings, 1, weight), x.tobytes()[:4])
    yield push * 4 + frames.infer(x) + frames.frame(UNLOAD, message(b"net", 4))
    for chosen in (b"", settings):
        snapshot = frames.frame(SNAPSHOT, message(b"past", chosen, 1, b"net", 1))
        calls = frames.frame(frames.OPEN_MODEL, message(b"past", 1)) + frames.infer(x, 2) * 2
        yield snapshot + calls + frames.frame(UNLOAD, message(b"net"))
    yield frames.frame(PROFILE, message(1, message(1, bytes([4, 8]), 0, x.nbytes)), x.tobytes())

    # One row, with a seed. A string is sent as an int64.
    tensors = [message(1, bytes([2]), 0, 4)] * (WIDE_INPUTS - 1) + [message(7, bytes([2]), 0, 8)]
    call = message(2) + b"".join(frames.field(2, each) for each in tensors)
    call += b"".join(frames.field(3, message(port, 8)) for port in (0, 1))
    call += frames.field(6, 1) + frames.field(7, 99)
    load = frames.frame(LOAD, message(b"wide", frames.field(7, 1 << 20), 1), wide_model())
    opening = frames.frame(frames.OPEN_MODEL, message(b"wide"))
    yield load + opening + frames.frame(frames.INFER, call, bytes(8))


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
    for change in model_changes():
        for first in (0, AS_ADMIN, AS_ADMIN | IN_STEPS):
            yield bytes([first]) + opening + change


def slot_seeds() -> Iterator[bytes]:
    """The short ones reach the first two tensors, and the long ones the row hashes."""
    on_device = DEVICE_INPUTS | DEVICE_OUTPUTS
    choices = [(0, 0), (0, SLOT_RETRIED), (0, SLOT_SEEDED), (0, SLOT_HASHED)]
    choices += [(DEVICE_OUTPUTS, 0), (on_device, SLOT_SEEDED), (0, SLOT_STREAMED)]
    choices += [(0, SLOT_ALLOC_TENSOR), (on_device, SLOT_FREE_TENSOR)]
    for model in (DOUBLER, SEQUENCES, LOOKUP, WIDE):
        for placement, flags in choices:
            for length in (260, 3640):
                yield bytes([model, placement, flags, 0]) + bytes(length)
    yield bytes([LOOKUP, LARGE_INPUT, SLOT_STREAMED, 40]) + bytes(260)


def onnx_seeds() -> Iterator[bytes]:
    """ONNX's own cases. In a second form, all inputs but the first are initializers."""
    yield wide_model()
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
    arrays += [r'[["a", ""], ["\u00e9\"]", "\u0000"]]']
    for dtype in range(17):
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


def settings_seeds() -> Iterator[bytes]:
    """The example file with every key in force, in pieces and whole, and a record."""
    example = (ROOT / "configs/gpud.ini").read_text()
    text = "".join(re.findall(r"^#?([\[\w].*\n)", example, re.MULTILINE))
    yield from (section.encode() for section in re.findall(r"\[[^[]*", text))
    yield text.encode()
    yield '[Model a]\r\nwarm_up = "x=1x2" ; note\r\nresult-cache = 0\r\n'.encode("utf-16")

    settings = {"precision": "fp16", "max_batch": 8, "batch_delay_us": 100, "priority": -1}
    settings |= {"keep_versions": 2, "warm_up": "x=1", "result_cache": 2**20, "reproducible": True}
    file = {"version": 1, "folder": 1, "fingerprint": "0f" * 16}
    saved = {"version": 2, "fingerprint": "0f" * 16, "settings": settings}
    yield json.dumps({"last_version": 2, "files": [file], "saved": [saved]}).encode()


SEEDS = {
    "frames": frame_seeds,
    "slots": slot_seeds,
    "onnx": onnx_seeds,
    "tensors": tensor_seeds,
    "arrays": array_seeds,
    "config": config_seeds,
    "settings": settings_seeds,
    "oip": oip_seeds,
}

if __name__ == "__main__":
    write_models(Path(sys.argv[1]) / "models")
    for name, make in SEEDS.items():
        folder = Path(sys.argv[1]) / name
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(make()):
            (folder / str(number)).write_bytes(seed)
