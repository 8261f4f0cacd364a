"""Times MiniLM's dense layers at 32 x 128 tokens, in floats and dynamically quantized.

PATH=build/bin:$PATH python3 tests/bench/quantized.py [--device cpu] [--files FLOAT.onnx INT8.onnx]
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).parents[1] / "system"))

from harness import Arrays, Daemon, make_model, node, tensor

ROWS, TOKENS, WIDTH, LAYERS, REPEATS = 32, 128, 384, 6, 3
RANDOM = np.random.default_rng(0)


def network(quantized: bool) -> onnx.ModelProto:
    nodes, name = [], "x"
    weights: Arrays = {"scale": np.array(1e-3, np.float32), "gain": np.ones(WIDTH, np.float32)}
    for i, shape in enumerate([(WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)] * LAYERS):
        steps = RANDOM.integers(-100, 100, shape, np.int8)
        weights[f"w{i}"] = steps if quantized else steps * weights["scale"]
        if quantized:
            nodes += [
                node("DynamicQuantizeLinear", name, f"q{i} s{i} z{i}"),
                node("MatMulInteger", f"q{i} w{i} z{i}", f"sums{i}"),
                node("Cast", f"sums{i}", f"floats{i}", to=onnx.TensorProto.FLOAT),
                node("Mul", f"s{i} scale", f"both{i}"),
                node("Mul", f"floats{i} both{i}", f"p{i}"),
            ]
        else:
            nodes.append(node("MatMul", f"{name} w{i}", f"p{i}"))
        name = f"y{i}"
        is_wide = shape[1] > WIDTH
        operator, operands = ("Gelu", f"p{i}") if is_wide else ("LayerNormalization", f"p{i} gain")
        nodes.append(node(operator, operands, name))
    shape3 = (ROWS, TOKENS, WIDTH)
    return make_model(nodes, [tensor("x", shape3)], [tensor(name, shape3)], weights, opset=20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--files", nargs=2, type=Path, help="two forms of a real encoder")
    options = parser.parse_args()
    forms = options.files or [network(False), network(True)]
    ones = np.ones((ROWS, TOKENS), np.int64)
    inputs: Arrays = {"x": RANDOM.normal(size=(ROWS, TOKENS, WIDTH)).astype(np.float32)}
    if options.files:
        inputs = {"input_ids": 999 * ones, "attention_mask": ones, "token_type_ids": 0 * ones}
    models = dict(zip(("float", "quantized"), forms, strict=True))
    with Daemon(models, device=options.device) as daemon:
        for name in models:
            model, seconds = daemon.model(name), []
            for _ in range(1 + REPEATS):
                start = time.perf_counter()
                model.infer(inputs)
                seconds.append(time.perf_counter() - start)
            print(f"{name}: {1e3 * min(seconds):.2f} ms")


if __name__ == "__main__":
    main()
