"""Triton's Python clients, unmodified: HTTP, gRPC on TCP and on a Unix socket, and asyncio."""

import asyncio
import queue

import numpy as np
import pytest

import oip
from harness import make_model, node, tensor
from harness.programs import PATIENCE_S
from survival import POISONS, doubler, wait_until

http = pytest.importorskip("tritonclient.http")
grpc = pytest.importorskip("tritonclient.grpc")
utils = pytest.importorskip("tritonclient.utils")

A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = np.full((2, 3), 0.25, np.float32)
TOKEN = "a-token-for-these-tests"


def inputs_for(module, arrays, **options):
    made = []
    for name, array in arrays.items():
        made.append(module.InferInput(name, array.shape, utils.np_to_triton_dtype(array.dtype)))
        made[-1].set_data_from_numpy(array, **options)
    return made


class Frontend:
    """Hides where the two clients differ."""

    def __init__(self, daemon, kind):
        addresses = {"http": daemon.http, "grpc": daemon.grpc, "unix": f"unix:{daemon.grpc_socket}"}
        self.module = http if kind == "http" else grpc
        self.client = self.module.InferenceServerClient(addresses[kind])

    def infer(self, model, arrays, **options):
        return self.client.infer(model, inputs_for(self.module, arrays), **options)

    def ask(self, method, *arguments, **options):
        as_json = {"as_json": True} if self.module is grpc else {}
        return getattr(self.client, method)(*arguments, **options, **as_json)

    def assert_refused(self, call, http_status, grpc_status, words):
        with pytest.raises(utils.InferenceServerException) as caught:
            call()
        status = f"StatusCode.{grpc_status}" if self.module is grpc else str(http_status)
        assert caught.value.status() == status, caught.value
        assert words in caught.value.message()


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon(oip.models(), device=device, http=True, grpc=True)


@pytest.fixture(params=["http", "grpc", "unix"])
def frontend(request, daemon):
    made = Frontend(daemon, request.param)
    with made.client:
        yield made


def test_health_and_server_metadata(frontend):
    assert frontend.client.is_server_live()
    assert frontend.client.is_server_ready()
    assert frontend.client.is_model_ready("pair", "1")
    assert not any(frontend.client.is_model_ready(name) for name in ("broken", "absent"))
    assert not frontend.client.is_model_ready("pair", "2")
    server = frontend.ask("get_server_metadata")
    assert server["name"] == "gpud"
    assert "statistics" in server["extensions"]
    assert not [name for name in server["extensions"] if "shared_memory" in name]


def test_model_metadata_and_config(frontend):
    metadata = frontend.ask("get_model_metadata", "pair")
    assert (metadata["name"], metadata["versions"]) == ("pair", ["1"])
    assert [
        (port["name"], port["datatype"], [int(size) for size in port["shape"]])
        for port in metadata["inputs"] + metadata["outputs"]
    ] == [(name, "FP32", [-1, 3]) for name in ("a", "b", "sum", "difference")]

    for model, batches, data_type, dims in (("pair", 1, "FP32", [3]), ("INT8", 0, "INT8", [-1])):
        config = frontend.ask("get_model_config", model)
        config = config.get("config", config)
        assert (config.get("max_batch_size", 0) > 0) == batches
        for port in config["input"] + config["output"]:
            assert port["data_type"] == f"TYPE_{data_type}"
            assert [int(size) for size in port["dims"]] == dims


def test_the_index_says_why_a_model_is_not_ready(frontend):
    index = frontend.ask("get_model_repository_index")
    entries = {
        each["name"]: each for each in (index if frontend.module is http else index["models"])
    }
    assert entries.keys() == oip.models().keys()
    assert (entries["pair"]["state"], entries["pair"]["version"]) == ("READY", "1")
    assert entries["broken"]["state"] == "UNAVAILABLE"
    assert "Frobnicate" in entries["broken"]["reason"]


def test_statistics_count_rows_and_requests(frontend):
    def counts():
        (stats,) = frontend.ask("get_inference_statistics", "pair")["model_stats"]
        times = stats["inference_stats"]
        parts = [times[name].get("count", 0) for name in ("success", "queue", "fail")]
        rest = [stats.get("inference_count", 0), times["compute_infer"].get("ns", 0)]
        return np.array([int(number) for number in parts + rest])

    before = counts()
    frontend.infer("pair", {"a": A, "b": B})
    frontend.assert_refused(
        lambda: frontend.infer("pair", {"a": A}), 400, "INVALID_ARGUMENT", "missing"
    )
    *rises, compute_ns = counts() - before
    assert rises == [1, 1, 1, 2]
    assert compute_ns > 0
    assert len(frontend.ask("get_inference_statistics")["model_stats"]) == len(oip.models()) - 1


@pytest.mark.parametrize("datatype", oip.DATATYPES)
def test_every_datatype_comes_back_exactly(frontend, datatype):
    x = oip.extremes(datatype)
    y = frontend.infer(datatype, {"x": x}).as_numpy("y")
    assert (y.dtype, y.tobytes()) == (x.dtype, x.tobytes())


def test_inputs_are_matched_by_name_and_outputs_may_be_chosen(frontend):
    wanted = [frontend.module.InferRequestedOutput("difference")]
    result = frontend.infer("pair", {"b": B, "a": A}, outputs=wanted, request_id="r1", priority=1)
    np.testing.assert_array_equal(result.as_numpy("difference"), A - B)
    assert result.as_numpy("sum") is None
    response = result.get_response(**({"as_json": True} if frontend.module is grpc else {}))
    assert [response[key] for key in ("id", "model_name", "model_version")] == ["r1", "pair", "1"]


@pytest.mark.parametrize("size", [0, 3 * oip.MIB])
def test_empty_and_large_tensors_with_an_odd_name(frontend, size):
    x = np.arange(size, dtype=np.float32)
    result = frontend.infer(oip.ODD_NAME, {"x": x}, model_version="1", priority=9)
    np.testing.assert_array_equal(result.as_numpy("y"), x)


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(frontend, algorithm):
    keys = ["request_compression_algorithm", "response_compression_algorithm"]
    options = dict.fromkeys(
        keys if frontend.module is http else ["compression_algorithm"], algorithm
    )
    x = np.arange(100_000, dtype=np.int32) % 1000
    np.testing.assert_array_equal(frontend.infer("INT32", {"x": x}, **options).as_numpy("y"), x)


def test_json_and_binary_tensors_mix(daemon):
    inputs = inputs_for(http, {"a": A}, binary_data=False) + inputs_for(http, {"b": B})
    outputs = [http.InferRequestedOutput("sum", False), http.InferRequestedOutput("difference")]
    with http.InferenceServerClient(daemon.http, concurrency=4) as client:
        for call in [client.async_infer("pair", inputs, outputs=outputs) for _ in range(8)]:
            result = call.get_result()
            assert result.get_output("sum")["data"] == (A + B).ravel().tolist()
            np.testing.assert_array_equal(result.as_numpy("difference"), A - B)


@pytest.mark.parametrize(
    ("model", "arrays", "options", "refusal"),
    [
        ("pear", {"a": A}, {}, (404, "NOT_FOUND", "pear")),
        ("../pair", {"a": A}, {}, (404, "NOT_FOUND", "")),
        ("pair", {"a": A}, {"model_version": "7"}, (404, "NOT_FOUND", "7")),
        ("pair", {"a": A}, {"model_version": "x"}, (400, "INVALID_ARGUMENT", "version")),
        ("broken", {"x": A}, {}, (501, "UNIMPLEMENTED", "Frobnicate")),
        ("pair", {"a": A, "bb": B}, {}, (400, "INVALID_ARGUMENT", "the nearest is 'b'")),
        ("pair", {"a": A, "b": B.T}, {}, (400, "INVALID_ARGUMENT", "got float32 [3, 2]")),
        ("INT8", {"x": A[0]}, {}, (400, "INVALID_ARGUMENT", "expected int8")),
        ("INT8", {"x": np.array([b"a"], object)}, {}, (400, "INVALID_ARGUMENT", "BYTES")),
        ("slow", {"x": np.ones((99999, 1), "f")}, {"timeout": 1}, (503, "UNAVAILABLE", "slow")),
    ],
)
def test_refusals(frontend, model, arrays, options, refusal):
    frontend.assert_refused(lambda: frontend.infer(model, arrays, **options), *refusal)
    np.testing.assert_array_equal(frontend.infer("pair", {"a": A, "b": B}).as_numpy("sum"), A + B)


def test_other_extensions_are_unimplemented(frontend):
    client = frontend.client
    shared = frontend.module.InferInput("x", [1], "FP32")
    shared.set_shared_memory("region", 4)
    for call in (
        lambda: client.register_system_shared_memory("region", "/key", 4),
        lambda: client.infer("FP32", [shared]),
        client.unregister_cuda_shared_memory,
        client.get_trace_settings,
        client.get_log_settings,
    ):
        frontend.assert_refused(call, 501, "UNIMPLEMENTED", "unimplemented")
    assert not frontend.ask("get_system_shared_memory_status")
    assert not frontend.ask("get_cuda_shared_memory_status")


def test_a_stream_answers_in_order_and_outlives_errors(daemon):
    answers = queue.Queue()
    with grpc.InferenceServerClient(daemon.grpc) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        client.async_stream_infer("slow", inputs_for(grpc, {"x": np.ones((500, 1), "f")}))
        for i in range(200):
            inputs = inputs_for(grpc, {"x": np.int32([i])})
            client.async_stream_infer("absent" if i == 7 else "INT32", inputs, request_id=str(i))
        assert answers.get(timeout=PATIENCE_S).get_response().model_name == "slow"
        for i in range(200):
            answer = answers.get(timeout=PATIENCE_S)
            if i == 7:
                assert "absent" in answer.message()
            else:
                assert (answer.get_response().id, answer.as_numpy("y")[0]) == (str(i), i)


@pytest.mark.parametrize("kind", ["http", "grpc"])
def test_asyncio(daemon, kind):
    module = pytest.importorskip(f"tritonclient.{kind}.aio")

    async def talk():
        async with module.InferenceServerClient(getattr(daemon, kind)) as client:
            assert await client.is_model_ready("pair")
            with pytest.raises(utils.InferenceServerException, match="absent"):
                await client.get_model_metadata("absent")
            calls = [client.infer("FP32", inputs_for(module, {"x": x})) for x in sent]
            return [result.as_numpy("y") for result in await asyncio.gather(*calls)]

    sent = np.arange(64 * 500, dtype=np.float32).reshape(64, 500)
    np.testing.assert_array_equal(asyncio.run(talk()), sent)


def test_tcp_needs_the_token_for_all_but_health(start_daemon, tmp_path):
    token_file = tmp_path / "token"
    token_file.write_text(TOKEN)
    token_file.chmod(0o600)
    models, flags = {"FP32": oip.echo(np.float32)}, ["--token-file", token_file]
    daemon = start_daemon(models, http=True, grpc=True, flags=flags)

    def check(frontend):
        def infer(token):
            headers = {"authorization": f"Bearer {token}"}
            return frontend.infer("FP32", {"x": A[0]}, headers=headers).as_numpy("y")

        assert frontend.client.is_server_ready()
        frontend.assert_refused(
            frontend.client.get_server_metadata, 401, "UNAUTHENTICATED", "Bearer"
        )
        frontend.assert_refused(lambda: infer(TOKEN + "x"), 401, "UNAUTHENTICATED", "is wrong")
        frontend.assert_refused(
            lambda: frontend.client.unload_model("FP32"), 401, "UNAUTHENTICATED", ""
        )
        np.testing.assert_array_equal(infer(TOKEN), A[0])
        frontend.client.close()

    check(Frontend(daemon, "http"))
    check(Frontend(daemon, "grpc"))
    assert oip.fetch(daemon.http, "/metrics").headers["WWW-Authenticate"] == "Bearer"
    with Frontend(daemon, "unix").client as local:
        assert local.is_model_ready("FP32")


@pytest.mark.parametrize("kind", ["http", "grpc"])
def test_a_triton_repository_loads_and_unloads(start_daemon, tmp_path, kind):
    def add_version(number):
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / "model.onnx").write_bytes(adder(number).SerializeToString())

    def added(**options):
        result = frontend.infer("net", {"x": np.zeros(1, np.float32)}, **options)
        return result.as_numpy("y")[0]

    def adder(amount):
        ports = [tensor("x", ["n"])], [tensor("y", ["n"])]
        return make_model([node("Add", "x c", "y")], *ports, {"c": np.float32([amount])})

    add_version(1)
    add_version(3)
    (tmp_path / "config.pbtxt").write_text('platform: "onnxruntime_onnx"\nmax_batch_size: 8\n')
    daemon = start_daemon({"net": tmp_path}, http=True, grpc=True)
    frontend = Frontend(daemon, kind)
    with frontend.client as client:
        assert added() == added(model_version="3") == 3
        client.unload_model("net")
        assert not client.is_model_ready("net")
        frontend.assert_refused(added, 404, "NOT_FOUND", "net")
        client.load_model("net")
        assert added() == 3

        newest = daemon.client.load("net", adder(7), keep_versions=2)
        older, newer = frontend.ask("get_model_metadata", "net")["versions"]
        assert (newer, added(), added(model_version=older)) == (str(newest), 7, 3)
        (stats,) = frontend.ask("get_inference_statistics", "net")["model_stats"]
        assert stats["version"] == newer

        frontend.assert_refused(lambda: client.load_model("absent"), 404, "NOT_FOUND", "absent")
        frontend.assert_refused(lambda: client.load_model(".net"), 400, "INVALID_ARGUMENT", "name")
        overridden = {"config": "{}"}
        frontend.assert_refused(
            lambda: client.load_model("net", **overridden), 501, "UNIMPLEMENTED", "config"
        )
    page = {"Origin": "http://example.com"}
    assert oip.fetch(daemon.http, "/v2/repository/models/net/unload", b"", page).status == 403


@pytest.mark.parametrize("kind", ["http", "grpc", "unix"])
def test_a_lost_device_is_an_error_and_the_same_address_serves_again(start_daemon, kind):
    def double(x):
        frontend = Frontend(daemon, kind)
        with frontend.client:
            return frontend.infer("net", {"x": np.float32([[x]])}).as_numpy("y")[0, 0]

    daemon = start_daemon({"net": doubler()}, program="gpud-faulty", http=True, grpc=True)
    with pytest.raises((utils.InferenceServerException, OSError)):
        double(POISONS)
    assert wait_until(lambda: daemon.log().count("ready:") == 2)
    assert double(4) == 8
