"""Trains the demo's model, and writes digits.onnx, images.csv and labels.csv beside this file.

    pip install onnx scikit-learn && python train.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998, CC BY 4.0): 1,797 images of 8 x 8 pixels, each
from 0 to 16. A fifth of them is held out of training, and goes to the two CSV files.
"""

from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

FOLDER = Path(__file__).parent
DARKEST = 16

Layer = tuple[NDArray[np.float64], NDArray[np.float64]]


def to_onnx(layers: list[Layer]) -> onnx.ModelProto:
    """A dense network of these weights and biases, from raw pixels to probabilities."""
    constants = [numpy_helper.from_array(np.array(1 / DARKEST, np.float32), "scale")]
    nodes = [helper.make_node("Mul", ["pixels", "scale"], ["x0"])]
    for i, (weight, bias) in enumerate(layers):
        constants.append(numpy_helper.from_array(weight.astype(np.float32), f"weight{i}"))
        constants.append(numpy_helper.from_array(bias.astype(np.float32), f"bias{i}"))
        nodes.append(helper.make_node("Gemm", [f"x{i}", f"weight{i}", f"bias{i}"], [f"sum{i}"]))
        if i + 1 < len(layers):
            nodes.append(helper.make_node("Relu", [f"sum{i}"], [f"x{i + 1}"]))
        else:
            nodes.append(helper.make_node("Softmax", [f"sum{i}"], ["probabilities"]))

    pixels = helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", 64])
    answer = helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", 10])
    graph = helper.make_graph(nodes, "digits", [pixels], [answer], constants)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    images, held_images, labels, held_labels = train_test_split(
        images, labels, test_size=0.2, stratify=labels, random_state=0
    )
    network = MLPClassifier(hidden_layer_sizes=(128, 64), max_iter=500, random_state=0)
    network.fit(images / DARKEST, labels)
    print(f"held-out accuracy: {network.score(held_images / DARKEST, held_labels):.2%}")

    layers = list(zip(network.coefs_, network.intercepts_, strict=True))
    onnx.save(to_onnx(layers), FOLDER / "digits.onnx")
    np.savetxt(FOLDER / "images.csv", held_images, fmt="%d", delimiter=",")
    np.savetxt(FOLDER / "labels.csv", held_labels, fmt="%d")


if __name__ == "__main__":
    main()
