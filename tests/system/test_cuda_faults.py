"""How the CUDA backend meets a lost device or a broken kernel, on a mock of the runtime."""

import re

import numpy as np
import pytest

from harness import GpudError, find_program, make_model, node, tensor
from survival import doubler, wait_until

MOCK = find_program("gpud").parents[1] / "tests" / "mock_cuda.so"

pytestmark = pytest.mark.skipif(not MOCK.exists(), reason="built without the CUDA backend")


@pytest.fixture
def start_on_mock(start_daemon, tmp_path_factory):
    def start(models, switches, cache=None, **failures):
        cache = cache or tmp_path_factory.getbasetemp() / "mock-kernels"
        return start_daemon(
            models,
            device="cuda",
            precision="fp16",
            flags=["--log-level", "debug", "--cache", cache],
            env={"LD_PRELOAD": str(MOCK), "GPUD_CUDA_TEST": switches, **failures},
        )

    return start


def restarts(daemon):
    try:
        with daemon.connect() as client:
            return client.report("status")["restarts"]
    except GpudError:
        return None


# The second is not among the errors that are known to poison a context.
@pytest.mark.parametrize("code", [999, 1])
def test_any_failed_wait_is_a_lost_device(start_on_mock, tmp_path, code):
    error = tmp_path / "error"
    daemon = start_on_mock({"net": doubler()}, "tuned", MOCK_CUDA_ERROR=str(error))
    model, inputs = daemon.model("net"), {"x": np.ones((1, 1), np.float32)}
    model.infer(inputs)
    error.write_text(str(code))
    model.infer(inputs)
    assert re.search(rf"the device is lost: .*CUDA error {code}\)", daemon.log())
    assert restarts(daemon) == 1


def dense_layer():
    ports = [tensor("x", ["rows", 3, 64])], [tensor("y", ["rows", 3, 32])]
    return make_model([node("MatMul", "x w", "y")], *ports, {"w": np.ones((64, 32), np.float32)})


def test_a_candidate_that_cannot_be_built_is_left_out(start_on_mock):
    daemon = start_on_mock({"net": dense_layer()}, "force=mma_32x32", MOCK_CUDA_BROKEN="mma_32x32")
    daemon.model("net").infer({"x": np.ones((1, 3, 64), np.float32)})
    assert re.search(r"matmul_mma_32x32\w* is left out", daemon.log())
    assert set(re.findall(r"matmul [^:]*: runs as (\w+)", daemon.log())) == {"plain"}


def test_a_candidate_that_lost_the_device_is_not_tried_again(start_on_mock, tmp_path):
    model = dense_layer()
    daemon = start_on_mock({}, "force=mma_32x32", tmp_path / "cache", MOCK_CUDA_TRAP="mma_32x32")
    (daemon.folder / "net.onnx").write_bytes(model.SerializeToString())
    daemon.cli("load", "net", daemon.folder / "net.onnx", check=False)
    assert wait_until(lambda: restarts(daemon) == 1)

    daemon.cli("load", "net", daemon.folder / "net.onnx")
    assert daemon.log().count("mma_32x32 lost the device, and will not be tried again") == 1
    assert set(re.findall(r"matmul [^:]*: runs as (\w+)", daemon.log())) == {"plain"}
    assert restarts(daemon) == 1
