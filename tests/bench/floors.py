"""What the card can do at best, and what a row asks of it."""

import math
import statistics
from collections.abc import Callable
from functools import partial

import onnx
import torch

from cases import Cases
from common import Record, load_arrays
from harness import reference
from peers import repeat_us

COPY_BYTES = 64 << 20
MATRIX_SIZE = 8192


def median_us(job: Callable[[], object], calls: int) -> float:
    repeat_us([job], calls=2, seconds=0)
    return statistics.median(repeat_us([job], calls, seconds=0))


def copy_bytes_per_us() -> float:
    host = torch.ones(COPY_BYTES, dtype=torch.uint8).pin_memory()
    return COPY_BYTES / median_us(partial(host.cuda().copy_, host, non_blocking=True), 20)


def flops_per_us(precision: str) -> float:
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    matrix = torch.empty(MATRIX_SIZE, MATRIX_SIZE, dtype=torch.half).cuda().normal_()
    matrix = matrix if precision == "fp16" else matrix.float()
    return 2 * MATRIX_SIZE**3 / median_us(lambda: matrix @ matrix, 9)


def round_trip_us() -> float:
    counter, graph = torch.zeros(1).cuda().add_(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter.add_(1)
    return median_us(graph.replay, 1000)


def measure_floors() -> Record:
    return {
        "round_trip_us": round_trip_us(),
        "copy_bytes_per_us": copy_bytes_per_us(),
        "flops_per_us": {each: flops_per_us(each) for each in ("fp16", "tf32", "fp32")},
    }


def flops_per_row(cases: Cases) -> int:
    """Counts products and convolutions, by the shapes that one row gives their tensors."""
    model = onnx.load(cases.model())
    nodes = [each for each in model.graph.node if each.op_type in ("Conv", "Gemm", "MatMul")]
    weights = {each.name: tuple(each.dims) for each in model.graph.initializer}
    names = {name for each in nodes for name in (each.input[1], each.output[0])}
    names -= {*weights, *(output.name for output in model.graph.output)}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = reference(model)({name: x[:1] for name, x in cases.first().items()})
    shapes = weights | {name: value.shape for name, value in values.items()}

    flops = 0
    for node in nodes:
        factor, output = shapes[node.input[1]], values[node.output[0]]
        depth = factor[-2] if node.op_type == "MatMul" else math.prod(factor) // output.shape[1]
        flops += 2 * depth * output.size
    return flops


def copied_bytes(cases: Cases) -> int:
    """In the busier direction, since the two can overlap. Outputs travel as float32."""
    outputs = load_arrays(cases.path("expected")).values()
    sent = sum(x.nbytes for x in cases.first().values())
    return int(max(sent, sum(4 * each[0].size for each in outputs)))
