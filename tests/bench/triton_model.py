"""For Triton's Python backend: runs the model.onnx beside it on one thread of ONNX Runtime."""

import os
import sys
from pathlib import Path
from typing import Any

# Triton's interpreter does not see the packages of the one that started it.
sys.path += os.environ["GPUD_MODULE_PATH"].split(":")

import onnxruntime
import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        path = Path(arguments["model_repository"], arguments["model_version"], "model.onnx")
        self.session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        self.names = [output.name for output in self.session.get_outputs()]

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        outputs = self.session.run(None, {x.name(): x.as_numpy() for x in request.inputs()})
        return backend.InferenceResponse(list(map(backend.Tensor, self.names, outputs)))
