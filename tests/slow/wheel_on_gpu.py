"""Checks that a wheel uses the GPU with no NVIDIA libraries but PyTorch's. It needs no network.

python3 tests/slow/wheel_on_gpu.py dist/gpud-*.whl

That Python must have torch, onnx and onnxscript. The wheel goes into a temporary folder.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

NEEDED = ("libcudart", "libcublasLt", "libcudnn", "libnvrtc")


def check(site: str) -> None:
    import torch

    import gpud

    assert gpud.__file__.startswith(site), gpud.__file__
    nn = torch.nn
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 10))
    x = torch.randn(5, 3, 16, 16)
    with gpud.serve(device="cuda", cache=f"{site}/cache") as client:
        client.push("net", net, x)
        got = torch.from_numpy(client.model("net")(x))
        torch.testing.assert_close(got, net(x), atol=1e-4, rtol=1e-4)
        status = client.status()
        mapped = set(re.findall(r"/\S+\.so\S*", Path(f"/proc/{status['pid']}/maps").read_text()))
    print("device:", status["device"]["name"])
    assert f"{site}/gpud/lib/gpud/cuda.so" in mapped
    for library in NEEDED:
        paths = sorted(path for path in mapped if Path(path).name.startswith(library))
        print(*paths, sep="\n")
        assert paths and all("-packages/nvidia/" in path for path in paths), library
    print("the wheel used the GPU, with NVIDIA's wheels only")


def main(wheel: str) -> None:
    # The driver's own folder stays on the path, and a toolkit's does not.
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    driver = [folder for folder in folders if folder and Path(folder, "libcuda.so.1").exists()]
    with tempfile.TemporaryDirectory() as site:
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps"]
        subprocess.run([*pip, "--target", site, wheel], check=True)
        env = os.environ | {"PYTHONPATH": site, "LD_LIBRARY_PATH": ":".join(driver)}
        command = [sys.executable, os.path.abspath(__file__), "--installed", site]
        sys.exit(subprocess.run(command, env=env, cwd=site, check=False).returncode)


if __name__ == "__main__":
    if sys.argv[1] == "--installed":
        check(sys.argv[2])
    else:
        main(sys.argv[1])
