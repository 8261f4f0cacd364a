"""perf_analyzer and KServe's Python client, unmodified. They are too heavy for ./run test.

pip install kserve 'perf-analyzer>=2.60'
PATH=build/bin:$PATH pytest tests/slow/test_other_clients.py
"""

import asyncio
import json
import subprocess

import kserve
import numpy as np
import pytest

import oip
from harness import Daemon, find_program
from harness.programs import PATIENCE_S

A = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def daemon():
    with Daemon(oip.models(), http=True, grpc=True) as started:
        yield started


def analyze(daemon, protocol, *options):
    words = [find_program("perf_analyzer"), "-i", protocol, "-u", getattr(daemon, protocol)]
    words += ["--measurement-interval", "100", "--stability-percentage", "999", *options]
    done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE_S)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("protocol", "options"),
    [
        ("http", "-m pair -b 4"),
        ("http", "-m pair -x 1 --async --concurrency-range 4"),
        ("http", "-m pair --input-tensor-format json --output-tensor-format json"),
        ("grpc", "-m pair -b 4"),
        ("grpc", "-m pair --async --concurrency-range 4 --grpc-compression-algorithm gzip"),
        ("grpc", "-m FP16 --shape x:5 --streaming --concurrency-range 4"),
    ],
)
def test_perf_analyzer_measures_and_reads_the_statistics(daemon, protocol, options):
    status, report = analyze(daemon, protocol, *options.split())
    assert status == 0, report
    assert "Successful request count" in report


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_perf_analyzer_validates_outputs(daemon, protocol, tmp_path):
    def validate(expected):
        cases = {
            "data": [{"a": [1.0, 2.0, 3.0], "b": [1.0, 1.0, 1.0]}],
            "validation_data": [{"sum": expected, "difference": [0.0, 1.0, 2.0]}],
        }
        (tmp_path / "data.json").write_text(json.dumps(cases))
        return analyze(daemon, protocol, "-m", "pair", "--input-data", tmp_path / "data.json")

    status, report = validate([2.0, 3.0, 4.0])
    assert status == 0, report
    assert validate([2.0, 3.0, 5.0])[0] != 0


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_perf_analyzer_is_told_of_a_wrong_name(daemon, protocol):
    status, report = analyze(daemon, protocol, "-m", "absent")
    assert status != 0
    assert "'absent'" in report


def request_for(model, binary):
    inputs = [kserve.InferInput(name, list(A.shape), "FP32") for name in "ab"]
    for each, array in zip(inputs, (A, 3 * A), strict=True):
        each.set_data_from_numpy(array, binary_data=binary)
    parameters = {"binary_data_output": True} if binary else None
    return kserve.InferRequest(model, inputs, request_id="r1", parameters=parameters)


def check_response(response):
    assert (response.id, response.model_name) == ("r1", "pair")
    np.testing.assert_array_equal(response.get_output_by_name("sum").as_numpy(), 4 * A)


@pytest.mark.parametrize("binary", [False, True])
def test_kserve_over_http(daemon, binary):
    async def talk():
        client, url = (
            kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")),
            f"http://{daemon.http}",
        )
        assert await client.is_server_live(url)
        assert await client.is_server_ready(url)
        assert await client.is_model_ready(url, "pair")
        assert not await client.is_model_ready(url, "broken")
        check_response(await client.infer(url, request_for("pair", binary), "pair"))
        with pytest.raises(Exception, match="no input is named 'a'"):
            await client.infer(url, request_for("FP32", binary), "FP32")
        await client.close()

    asyncio.run(talk())


@pytest.mark.parametrize("binary", [False, True])
def test_kserve_over_grpc(daemon, binary):
    async def talk():
        async with kserve.InferenceGRPCClient(daemon.grpc) as client:
            assert await client.is_server_live()
            assert await client.is_server_ready()
            assert await client.is_model_ready("pair")
            assert not await client.is_model_ready("broken")
            check_response(await client.infer(request_for("pair", binary)))
            with pytest.raises(Exception, match="no input is named 'a'"):
                await client.infer(request_for("FP32", binary))

    asyncio.run(talk())
