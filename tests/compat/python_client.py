"""A user's script, for whichever package PYTHONPATH names. It exits with 0 if all is well.

Usage: python_client.py SERVER lanes|socket|tcp TRIPLE.onnx

The daemon serves "net", which doubles rows of four numbers, and TRIPLE.onnx triples them. The
script prints the package's path and waits for the end of its input. The daemon may be replaced
meanwhile, and the script then calls the models that it has open once more.
"""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import gpud

X = np.arange(64, dtype=np.float32).reshape(16, 4)


def use_calls(model: gpud.Model) -> None:
    assert [(p.name, p.dtype, p.shape) for p in model.inputs] == [("x", "float32", (None, 4))]
    outputs = model.infer({"x": X}, ["y"], timeout=60, priority="high")
    assert outputs.version == 1 and np.array_equal(outputs["y"], 2 * X)

    with ThreadPoolExecutor(8) as pool:
        assert np.array_equal(np.concatenate(list(pool.map(model, X[:, None]))), 2 * X)

    async def call_each() -> None:
        rows = await asyncio.gather(*map(model.call_async, X[:, None]))
        assert np.array_equal(np.concatenate(rows), 2 * X)

    asyncio.run(call_each())


def use_memory(client: gpud.Client, model: gpud.Model) -> None:
    with client.buffer(X.shape) as x, client.buffer(X.shape) as y:
        x[:] = X
        model.infer({"x": x}, {"y": y})
        assert np.array_equal(y, 2 * X)
    with client.to_device(X) as source, client.device_tensor(X.shape, wait=False) as target:
        model.infer({"x": source}, {"y": target})
        assert np.array_equal(target.numpy(), 2 * X)


def use_loading(client: gpud.Client, path: Path) -> gpud.Model:
    """Returns a model that multiplies by 5."""
    first = client.load("mine", path.read_bytes())
    second = client.load("mine", path, precision="fp16", max_batch=7, keep_versions=3)
    client.push_weights("mine", {"w": 5 * np.eye(4, dtype=np.float32)})
    report = next(model for model in client.models() if model["name"] == "mine")
    assert (report["precision"], report["max_batch"]) == ("fp16", 7)
    assert np.array_equal(client.model("mine", first)(X), 3 * X)

    client.unload("mine", second)
    try:
        client.model("mine", second)
    except gpud.NotFoundError as error:
        assert error.status == "not_found"
    else:
        raise AssertionError("an unloaded version was opened")
    return client.model("mine")


def main(server: str, transport: str, path: str) -> None:
    with gpud.connect(server, shared_memory=transport != "socket") as client:
        assert client.status()["device"]["kind"] == "cpu"
        net = client.model("net")
        use_calls(net)
        use_memory(client, net)
        mine = use_loading(client, Path(path))
        assert np.array_equal(mine(X), 5 * X)

        print(gpud.__file__, flush=True)
        sys.stdin.read()
        use_calls(net)
        assert np.array_equal(mine(X), 5 * X)


if __name__ == "__main__":
    main(*sys.argv[1:])
