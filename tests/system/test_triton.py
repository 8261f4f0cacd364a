"""A Triton repository gives Triton's clients the answers that Triton's manual describes."""

import queue
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oip
from harness import make_model, node, refusal, tensor
from harness.programs import PATIENCE_S
from survival import wait_until
from test_oip_clients import Frontend, grpc, inputs_for
from triton_repository import adder, ensemble, ports, write_model
from versions import network

X = np.float32([[1, 5, 2], [9, -1, 4]])
ONE = {"1/model.onnx": adder(1)}
THREE = {f"{version}/model.onnx": adder(version) for version in (1, 2, 3)}
WIDE = 100  # A state of this many floats stays on the device.

RESHAPES = """max_batch_size: 8
    input [{ name: "x" data_type: TYPE_FP32 dims: [4, -1] reshape: { shape: [2, 2, -1] } },
           { name: "scale" data_type: TYPE_FP32 dims: [1] reshape: { shape: [] } }]
    output [{ name: "y" data_type: TYPE_FP32 dims: [1, 2, -1] reshape { shape: [2, -1] } },
            { name: "twice" data_type: TYPE_FP32 dims: 1 reshape {} }]"""
HINTS = """# Every form that the format allows.
    name: 'hin' "ts"; backend: "onnx\\x72untime", max_batch_size: 0x2
    instance_group [ { count: 2 kind: KIND_GPU gpus: [ 0, 1 ] }, < kind: KIND_CPU > ]
    optimization { priority: PRIORITY_MAX cuda { graphs: true } execution_accelerators {
        gpu_execution_accelerator : [ { name : "tensorrt" parameters { key: "a" value: "}" } } ] } }
    parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
    model_transaction_policy { decoupled: False }
    dynamic_batching { preferred_batch_size: [ 2 ] priority_levels: 5 default_priority_level: 3
        priority_queue_policy { key: 5 value { max_queue_size: 9 } } }"""


def reshaped():
    nodes = [node("ReduceMax", "x", "y", axes=[1], keepdims=0), node("Add", "scale scale", "twice")]
    inputs = [tensor("x", ["n", 2, 2, "m"]), tensor("scale", ["n"])]
    outputs = [tensor("y", ["n", 2, "m"]), tensor("twice", ["n"]), tensor("unlisted", ["n"])]
    return make_model([*nodes, node("Neg", "scale", "unlisted")], inputs, outputs)


def accumulator(width):
    """y is the sum so far, and `controls` what the daemon gave. An index of 1 fails the call."""
    nodes = [
        node("Gather", "zero index", "nothing"),
        node("Sum", "x state nothing", "next"),
        node("Identity", "next", "y"),
        *(node("Cast", name, f"{name}_f", to=1) for name in ("ready", "end", "id")),
        node("Concat", "start ready_f end_f id_f", "controls", axis=1),
    ]
    types = {"start": np.float32, "ready": np.bool_, "end": np.int32, "id": np.uint64}
    inputs = [tensor(name, ["n", width]) for name in ("x", "state")]
    inputs += [tensor(name, ["n", 1], dtype) for name, dtype in types.items()]
    outputs = [tensor(name, ["n", width]) for name in ("y", "next")]
    return make_model(
        nodes,
        [*inputs, tensor("index", ["n", 1], np.int64)],
        [*outputs, tensor("controls", ["n", 4])],
        {"zero": np.float32([0])},
    )


def sequence_model(width, idle_us=10**9):
    config = f"""max_batch_size: 4
    sequence_batching {{
      max_sequence_idle_microseconds: {idle_us} oldest {{ max_candidate_sequences: 4 }}
      control_input [
        {{ name: "start" control {{ kind: CONTROL_SEQUENCE_START fp32_false_true: [-0.5, 2] }} }},
        {{ name: "ready" control {{ kind: CONTROL_SEQUENCE_READY bool_false_true: [f, t] }} }},
        {{ name: "end" control {{ kind: CONTROL_SEQUENCE_END int32_false_true: [3, 4] }} }},
        {{ name: "id" control {{ kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 }} }} ]
      state {{ input_name: "state" output_name: "next" data_type: TYPE_FP32 dims: {width}
        initial_state {{ data_type: TYPE_FP32 dims: {width} data_file: "first" }} }} }}"""
    first = np.full(width, 100, np.float32).tobytes()
    return config, {"1/model.onnx": accumulator(width), "initial_state/first": first}


def history():
    config = """input { name: "x" data_type: TYPE_FP32 dims: -1 }
        output { name: "next" data_type: TYPE_FP32 dims: -1 }
        sequence_batching { max_sequence_idle_microseconds: 1000000000
          state { input_name: "state" output_name: "next" data_type: TYPE_FP32 dims: -1 } }"""
    inputs = [tensor("x", ["a"]), tensor("state", ["b"])]
    model = make_model([node("Concat", "state x", "next", axis=0)], inputs, [tensor("next", ["c"])])
    return config, {"1/model.onnx": model}


def warm_up(name="x"):
    sample = '{ name: "w" batch_size: 2 inputs { key: "%s" value { dims: %d zero_data: true } } }'
    return f"max_batch_size: 8 model_warmup [{sample % (name, 5)}, {sample % (name, 700)}]"


SERVED = {
    "default": ("", THREE | {"04/model.onnx": adder(4)}),
    "specific": ("version_policy { specific { versions: [1, 2, 7] } }", THREE),
    "latest": ("version_policy: { latest: { num_versions: 2 } }", THREE),
    "all": ("version_policy { all {} }", THREE),
    "beaten": ("version_policy { specific { versions: 1 } }", THREE),
    "named": ('default_model_filename: "new.onnx"', ONE | {"1/new.onnx": adder(9)}),
    "folder": ("", {"1/model.onnx/model.onnx": adder(9)}),
    "reshapes": (RESHAPES, {"1/model.onnx": reshaped()}),
    "labels": (
        ports(output='label_filename: "labels.txt"'),
        ONE | {"labels.txt": '\ufeffcat\r\n"é": dog\r\n'.encode()},
    ),
    "flat": (ports("[-1, 3]").replace("8", "0"), ONE),
    "bare": (None, {"1/model.onnx": oip.echo(np.uint64)}),
    "hints": (HINTS, ONE),
    "warm": (warm_up(), {"1/model.onnx": adder(1, "m")}),
    "delay": ("max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 200000 }", ONE),
    "no-delay": (
        """dynamic_batching { max_queue_delay_microseconds: 1000000
            default_queue_policy { default_timeout_microseconds: 900000 } }""",
        ONE,
    ),
    "impatient": (
        """dynamic_batching { priority_levels: 2 default_priority_level: 1
            max_queue_delay_microseconds: 50000
            priority_queue_policy { key: 2 value { default_timeout_microseconds: 1 } } }""",
        ONE,
    ),
    "cached": ("response_cache { enable: true }", ONE),
    "uncached": ("response_cache { enable: true }", ONE),
    "chain": (
        ensemble(("labels", -1, "b", "y"), ("all", 2, "x", "a"), ("specific", -1, "a", "b")),
        {"1": None},
    ),
    "nested": (ensemble(("chain", -1, "x", "a"), ("named", 1, "a", "y")), {}),
    "narrow": sequence_model(2),
    "wide": sequence_model(WIDE),
    "forgetful": sequence_model(2, idle_us=1),
    "history": history(),
}
# The configuration, the line that is blamed, and words of the message.
REFUSED = {
    "typo": ("\nmax_batchsize: 8", 2, "did you mean 'max_batch_size'"),
    "twice": ("max_batch_size: 8\nmax_batch_size: 4", 2, "given twice"),
    "open": ("\ninput {\n", 3, "'}' of line 2"),
    "quotes": ("name: “x”", 1, "not ASCII"),
    "range": ("max_batch_size: 4294967296", 1, "not a value"),
    "python": ('\n\nbackend: "python"', 3, 'backend "python"'),
    "plan": ('platform: "tensorrt_plan"', 1, "tensorrt_plan"),
    "ragged": ('input { name: "x"\nallow_ragged_batch: true }', 2, "allow_ragged_batch"),
    "batch-input": ("batch_input [{ kind: BATCH_ELEMENT_COUNT }]", 1, "batch_input"),
    "decoupled": ("model_transaction_policy {\ndecoupled: true }", 2, "decoupled"),
    "agents": ('model_repository_agents { agents { name: "checksum" } }', 1, "agents"),
    "by-gpu": ('cc_model_filenames { key: "7.5" value: "a" }', 1, "cc_model_filenames"),
    "strings": ('input { name: "x" data_type: TYPE_STRING }', 1, "TYPE_STRING"),
    "type": (ports().replace("FP32", "INT8"), 2, "TYPE_INT8"),
    "dims": (ports("[4]"), 2, "[?, 4]"),
    "reshape": (ports(output="reshape { shape: [2] }"), 3, "cannot reshape"),
    "stranger": ('output { name: "z" }', 1, "no output named 'z'"),
    "no-labels": (ports(output='label_filename: "gone"'), 3, "gone"),
    "outside": (ports(output='label_filename: "../labels/labels.txt"'), 3, "leads out"),
    "no-version": ("version_policy { specific { versions: 2 } }", 1, "version_policy"),
    "cold": (warm_up("z"), 1, "no input is named 'z'"),
    "no-step": (ensemble(("absent", -1, "x", "y")), 5, "'absent'"),
    "old-step": (ensemble(("default", 1, "x", "y")), 5, "no version 1"),
    "bad-step": (ensemble(("python", -1, "x", "y")), 5, 'line 3: backend "python"'),
    "loop": (ensemble(("all", 1, "y", "a"), ("all", 2, "a", "y")), 5, "the tensor 'y'"),
    "itself": (ensemble(("itself", -1, "x", "y")), 5, "contain themselves"),
    "no-state": ('sequence_batching { state { output_name: "s" } }', 1, "output named 's'"),
}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device, tmp_path_factory):
    root = tmp_path_factory.mktemp("triton")
    models = SERVED | {name: (config, ONE) for name, (config, *_) in REFUSED.items()}
    own = {"beaten": "keep-versions=2", "no-delay": "batch-delay=0", "uncached": "result-cache=0"}
    (root / "ini").write_text("".join(f"[model {name}]\n{key}\n" for name, key in own.items()))
    folders = {name: write_model(root / name, *model) for name, model in models.items()}
    flags = ["--config", root / "ini"]
    return start_module_daemon(folders, device=device, http=True, grpc=True, flags=flags)


@pytest.fixture(params=["http", "grpc"])
def frontend(request, daemon):
    made = Frontend(daemon, request.param)
    with made.client:
        yield made


def added(frontend, model, **options):
    (amount,) = np.unique(frontend.infer(model, {"x": X}, **options).as_numpy("y") - X)
    return amount


def config_of(frontend, model):
    config = frontend.ask("get_model_config", model)
    return config.get("config", config)


@pytest.mark.parametrize(
    ("model", "versions"),
    [("default", "3"), ("specific", "12"), ("latest", "23"), ("all", "123"), ("beaten", "23")],
)
def test_the_version_policy_chooses_the_folders(frontend, model, versions):
    assert frontend.ask("get_model_metadata", model)["versions"] == list(versions)
    assert added(frontend, model) == int(versions[-1])
    for version in "1234":
        assert frontend.client.is_model_ready(model, version) == (version in versions)
    assert [added(frontend, model, model_version=v) for v in versions] == list(map(int, versions))


def test_the_file_may_have_another_name_or_be_a_folder(frontend):
    assert added(frontend, "named") == added(frontend, "folder") == 9


def test_reshapes_and_listed_outputs(frontend):
    x, scale = np.arange(24, dtype=np.float32).reshape(2, 4, 3), np.float32([[1], [2]])
    result = frontend.infer("reshapes", {"x": x, "scale": scale})
    assert result.as_numpy("y").tolist() == x.reshape(2, 2, 2, 3).max(1, keepdims=True).tolist()
    assert result.as_numpy("twice").tolist() == [[2], [4]]
    assert result.as_numpy("unlisted") is None
    shapes = [port["shape"] for port in frontend.ask("get_model_metadata", "reshapes")["inputs"]]
    assert [list(map(int, shape)) for shape in shapes] == [[-1, 4, -1], [-1, 1]]


def classes(frontend, model, count, x=X):
    outputs = [frontend.module.InferRequestedOutput("y", class_count=count)]
    return np.char.decode(
        frontend.infer(model, {"x": x}, outputs=outputs).as_numpy("y").astype("S")
    )


def test_classification(frontend, daemon):
    expected = [['6.000000:1:"é": dog', "3.000000:2"], ["10.000000:0:cat", "5.000000:2"]]
    assert classes(frontend, "labels", 2).tolist() == expected
    assert classes(frontend, "labels", 99).shape == (2, 3)
    assert classes(frontend, "flat", 2).tolist() == ["10.000000:3", "6.000000:1"]
    assert classes(frontend, "flat", 1, np.float32([[np.nan, 0, 0]])).tolist() == ["1.000000:1"]
    assert classes(frontend, "bare", 2, np.uint64([5, 2**63])).tolist() == [f"{2**63}:1", "5:0"]

    outputs = [{"name": "y", "parameters": {"classification": 2}}]
    request = oip.json_request(X.tolist()) | {"outputs": outputs}
    (output,) = oip.fetch(daemon.http, "/v2/models/labels/infer", request).json()["outputs"]
    assert (output["datatype"], output["data"]) == ("BYTES", [*expected[0], *expected[1]])


def test_hints_change_no_answer_and_the_configuration_is_reported(frontend):
    assert added(frontend, "hints", priority=9) == 1
    config = config_of(frontend, "hints")
    assert (config["name"], config["backend"]) == ("hints", "onnxruntime")
    assert config["max_batch_size"] == 2
    assert list(map(int, config["input"][0]["dims"])) == [3]
    assert config["parameters"] == {"intra_op_thread_count": {"string_value": "1"}}
    assert config["dynamic_batching"]["priority_queue_policy"]["5"]["max_queue_size"] == 9
    assert config_of(frontend, "labels")["output"][0]["label_filename"] == "labels.txt"
    assert config_of(frontend, "chain")["ensemble_scheduling"]["step"][0]["input_map"] == {"x": "b"}
    config = config_of(frontend, "narrow")
    assert "dynamic_batching" not in config
    start = config["sequence_batching"]["control_input"][0]["control"][0]
    assert start["fp32_false_true"] == [-0.5, 2]
    assert [port["name"] for port in config["input"]] == ["x", "index"]


def test_warm_up_compiles_before_the_first_call(daemon):
    plans = daemon.model_report("warm")["plans"]
    for width in (5, 700):
        daemon.model("warm").infer({"x": np.zeros((1, width), np.float32)})
    assert daemon.model_report("warm")["plans"] == plans > 0


def test_queue_delays_and_timeouts(frontend, daemon):
    assert daemon.model_report("delay")["max_batch"] == 3
    start = time.monotonic()
    assert added(frontend, "delay") == 1
    assert time.monotonic() - start >= 0.2
    # The file's delay would outlast its timeout, but the daemon's own setting beats it.
    assert added(frontend, "no-delay") == 1
    assert added(frontend, "impatient") == added(frontend, "impatient", priority=3) == 1
    frontend.assert_refused(
        lambda: added(frontend, "impatient", priority=2), 503, "UNAVAILABLE", ""
    )


@pytest.mark.parametrize(("model", "rows"), [("cached", 2), ("uncached", 0), ("default", 0)])
def test_the_response_cache_answers_a_repeated_request(frontend, model, rows):
    def hits():
        (stats,) = frontend.ask("get_inference_statistics", model)["model_stats"]
        return int(stats["inference_stats"]["cache_hit"].get("count", 0))

    first, before = added(frontend, model), hits()
    assert (added(frontend, model), hits() - before) == (first, rows)


@pytest.mark.parametrize("model", REFUSED)
def test_a_refusal_has_the_name_and_the_line(daemon, model):
    _, line, words = REFUSED[model]
    message = refusal(daemon.model, model).message
    assert f"config.pbtxt: line {line}: " in message
    assert words in message


def test_an_ensemble_is_one_plan_that_batches_by_rows(frontend, daemon):
    before = [daemon.model_report(name)["batches"] for name in ("chain", "labels")]
    assert added(frontend, "chain") == 2 + 2 + 1
    after = [daemon.model_report(name)["batches"] for name in ("chain", "labels")]
    assert after == [before[0] + 1, before[1]]
    assert added(frontend, "nested") == 5 + 9
    assert classes(frontend, "chain", 1)[1].tolist() == ["14.000000:0:cat"]
    answers = daemon.infer_together("chain", [{"x": X[:1]}, {"x": X[1:]}])
    assert np.concatenate([answer["y"] for answer in answers]).tolist() == (X + 5).tolist()


def test_an_ensembles_steps_keep_their_own_weights_through_swaps(start_daemon, device, tmp_path):
    def gives(mark):
        y = daemon.model("both").infer({"x": np.ones((3, 8), np.float32)})["y"]
        return (y == (2 * mark * mark + 1) * 9).all()

    both = ensemble(("first", -1, "x", "a"), ("second", -1, "a", "y")).replace("[3]", "[8]")
    models = {
        "first": write_model(tmp_path / "first", None, {"1/model.onnx": network(1)}),
        "second": write_model(tmp_path / "second", None, {"1/model.onnx": network(3)}),
        "both": write_model(tmp_path / "both", both, {"1": None}),
    }
    daemon = start_daemon(models, device=device)
    assert gives(1)
    for mark in (2, 3, 4):
        write_model(models["first"], None, {f"{mark}/model.onnx": network(mark)})
        daemon.send_signal(signal.SIGHUP)
        assert wait_until(lambda mark=mark: gives(mark))


def step(frontend, model, amount, sequence, start=False, end=False, index=0, rows=1):
    x = np.full((rows, WIDE if model == "wide" else 2), amount, np.float32)
    arrays = {"x": x, "index": np.full((rows, 1), index, np.int64)}
    result = frontend.infer(
        model, arrays, sequence_id=sequence, sequence_start=start, sequence_end=end
    )
    assert result.as_numpy("next") is None
    assert result.as_numpy("controls").tolist() == [[2 if start else -0.5, 1, 3 + end, sequence]]
    (total,) = np.unique(result.as_numpy("y"))
    return total


@pytest.mark.parametrize("model", ["narrow", "wide"])
def test_a_sequence_carries_its_state(frontend, daemon, model):
    def refused(words, *arguments, **options):
        call = lambda: step(frontend, model, *arguments, **options)  # noqa: E731
        frontend.assert_refused(call, 400, "INVALID_ARGUMENT", words)

    refused("correlation ID", 1, 0, start=True)
    refused("START flag", 1, 7)
    refused("one row", 1, 7, start=True, rows=2)
    refused("uint64", 1, "seven", start=True)
    assert [step(frontend, model, 1, sequence, start=True) for sequence in (7, 8)] == [101, 101]
    assert (daemon.metric("gpud_pool_tensor_bytes") > 0) == (model == "wide")
    assert [step(frontend, model, 2, 7), step(frontend, model, 5, 8)] == [103, 106]
    refused("range", 50, 7, index=1)
    other = Frontend(daemon, "http")
    with other.client:
        assert step(other, model, 1, 7) == 104
    assert [step(frontend, model, 1, 7, end=True), step(frontend, model, 3, 8, start=True)] == [
        105,
        103,
    ]
    refused("START flag", 1, 7)
    assert step(frontend, model, 1, 8, end=True) == 104
    assert wait_until(lambda: daemon.metric("gpud_pool_tensor_bytes") == 0)


def test_an_idle_sequence_is_forgotten(frontend):
    assert step(frontend, "forgetful", 1, 1, start=True) == 101
    frontend.assert_refused(
        lambda: step(frontend, "forgetful", 1, 1), 400, "INVALID_ARGUMENT", "idle"
    )


@pytest.mark.threaded
def test_sequences_run_side_by_side(daemon):
    def play(sequence):
        frontend = Frontend(daemon, "grpc")
        with frontend.client:
            return [step(frontend, "wide", sequence, sequence, i == 0, i == 9) for i in range(10)]

    with ThreadPoolExecutor(8) as pool:
        for sequence, totals in enumerate(pool.map(play, range(1, 9)), 1):
            assert totals == [100 + sequence * i for i in range(1, 11)]


@pytest.mark.threaded
def test_a_streams_sequence_keeps_its_order_while_its_state_grows(daemon):
    parts = [np.full(size, i + 1, np.float32) for i, size in enumerate([200_000, 1, 2])]
    answers = queue.Queue()
    with grpc.InferenceServerClient(daemon.grpc) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        for i, x in enumerate(parts):
            inputs = inputs_for(grpc, {"x": x})
            client.async_stream_infer("history", inputs, sequence_id="a", sequence_start=i == 0)
        last = [answers.get(timeout=PATIENCE_S).as_numpy("next") for _ in parts][-1]
    np.testing.assert_array_equal(last, np.concatenate([[0], *parts]))


def test_changes_reach_the_model_its_ensembles_and_its_saved_versions(start_daemon, tmp_path):
    def gives(name):
        outputs, version = daemon.model(name).infer_with_version({"x": X})
        return version, outputs["y"][0, 0] - X[0, 0]

    net = write_model(tmp_path / "net", "", THREE)
    twice = ensemble(("net", -1, "x", "a"), ("net", -1, "a", "y"))
    models = {"net": net, "twice": write_model(tmp_path / "twice", twice, {"1": None})}
    daemon = start_daemon(models, flags=["--state", tmp_path / "state"])
    assert [gives("net"), gives("twice")] == [(3, 3), (1, 6)]
    write_model(net, "version_policy { specific { versions: 1 } }", {})
    assert wait_until(lambda: [gives("net"), gives("twice")] == [(1, 1), (1, 2)])
    assert "no weights" in refusal(daemon.client.load, "twice", {"c": np.float32([1])}).message

    write_model(net, "version_policy {", {})
    daemon.send_signal(signal.SIGHUP)
    assert wait_until(lambda: "error" in daemon.model_report("net"))
    assert gives("net") == (1, 1)
    write_model(net, ports("[3, 1] reshape { shape: 3 }"), {})
    daemon.restart()
    daemon.client.load("net", {"c": np.float32([7])})
    daemon.restart()
    outputs, version = daemon.model("net").infer_with_version({"x": X[..., None]})
    assert (version, outputs["y"].tolist()) == (4, (X[..., None] + 7).tolist())


def test_strict_readiness_needs_every_model(start_daemon, tmp_path):
    models = {name: write_model(tmp_path / name, "", ONE) for name in ("good", "bad")}
    shutil.rmtree(tmp_path / "bad/1")
    daemon = start_daemon(models, http=True, grpc=True, flags=["--strict-readiness=yes"])
    for kind in ("http", "grpc"):
        with Frontend(daemon, kind).client as client:
            assert (client.is_server_ready(), client.is_model_ready("good")) == (False, True)
    write_model(tmp_path / "bad", None, ONE)
    daemon.send_signal(signal.SIGHUP)
    assert wait_until(lambda: oip.answers(daemon.http, "/v2/health/ready"))
