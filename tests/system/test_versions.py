"""Loading, replacing and unloading over the socket; versions; and a model's own settings."""

import itertools
import time

import numpy as np
import onnx
import pytest

from harness import assert_outputs_close, make_model, node, reference, refusal, tensor
from survival import wait_until
from test_daemon import X, adder
from versions import WIDTH, ask, callers, network, weights


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    return start_module_daemon(device=device)


@pytest.fixture
def client(daemon):
    """Afterwards, unloading "net" must give back all the memory."""
    yield daemon.client
    if daemon.client.report("models")["models"]:
        daemon.client.unload("net")
    status = daemon.client.report("status")
    assert (status["pool"]["used_bytes"], status["models"]["ready"]) == (0, 0)


def test_a_caller_follows_the_newest_or_pins_one(daemon, client):
    assert client.load("net", network(10)) == 1
    newest, first = client.model("net"), client.model("net", 1)
    assert client.load("net", network(20)) == 2
    second = client.model("net", 2)
    assert [ask(model) for model in (newest, first, second)] == [(2, 20), (1, 10), (2, 20)]

    assert client.load("net", weights(30)) == 3
    assert [ask(model) for model in (newest, second)] == [(3, 30), (2, 20)]
    assert daemon.model_report("net")["versions"] == [2, 3]
    assert str(refusal(ask, first)) == "not_found: model 'net' no longer has version 1"
    assert "serves versions 2, 3" in refusal(client.model, "net", 1).message

    client.unload("net", 3)
    assert ask(newest) == (2, 20)
    client.unload("net")
    assert str(refusal(ask, newest)) == "not_found: model 'net' is not loaded any more"
    assert refusal(client.unload, "net").status == "not_found"
    assert client.load("net", network(40)) == 4
    assert ask(newest) == (4, 40)


def test_a_caller_cannot_follow_to_other_ports(client):
    old = client.load("net", adder(1))
    follower, pinned = client.model("net"), client.model("net", old)
    client.load("net", adder(2, "z"))
    assert "open it again" in refusal(follower.infer, {"x": X}).message
    assert pinned.infer({"x": X})["y"][0, 0] == 2
    assert client.model("net").infer({"x": X})["z"][0, 0] == 3


@pytest.mark.threaded
@pytest.mark.parametrize("keep", [1, 2])
def test_every_answer_is_of_one_version_while_good_and_broken_ones_come(daemon, client, keep):
    settings = {"max_batch": 4, "keep_versions": keep}
    marks = {client.load("net", network(1), **settings): 1}
    models = [daemon.connect(shared).model("net") for shared in (True, False)]
    with callers(models, rows=[1, 50]) as seen:
        for mark in range(2, 30):
            version = client.load("net", network(mark) if mark % 3 else weights(mark), **settings)
            marks[version] = mark
            assert refusal(client.load, "net", network(0).SerializeToString()[:-40])
            assert wait_until(lambda pair=(version, mark): pair in seen)
    assert seen <= set(marks.items())


def test_new_weights_reuse_the_plans_of_every_shape(daemon, client, device):
    """On a GPU, the padded plan that is made at load serves both shapes."""
    plans = 2 if device == "cpu" else 1
    shapes = [(2, 3, WIDTH), (1, 5, WIDTH)]
    client.load("net", network(1, ("n", "length", WIDTH)), keep_versions=1)
    model = client.model("net")
    assert [ask(model, shape)[1] for shape in shapes] == [1, 1]
    marks = itertools.count(2)

    def swap_reuses_both():
        mark = next(marks)
        client.load("net", weights(mark))
        report = daemon.model_report("net")
        assert report["plans"] == plans
        assert [ask(model, shape)[1] for shape in shapes] == [mark, mark]
        return report["reused_plans"] == plans

    assert not swap_reuses_both()  # No spare is idle yet.
    assert wait_until(swap_reuses_both)
    assert ask(model, (1, 7, WIDTH))[1] == next(marks) - 1


def convolution(seed):
    rng = np.random.default_rng(seed)
    shapes = {"w": (6, 2, 3, 3), "scale": 6, "shift": 6, "mean": 6, "variance": 6, "dense": (5, 96)}
    values = {name: rng.uniform(0.1, 1, shape).astype(np.float32) for name, shape in shapes.items()}
    nodes = [
        node("Conv", "x w", "c", pads=[1] * 4),
        node("BatchNormalization", "c scale shift mean variance", "n"),
        node("Reshape", "n flat", "f"),
        node("Gemm", "f dense", "y", transB=1),
    ]
    ports = [tensor("x", ["n", 2, 4, 4])], [tensor("y", ["n", 5])]
    return values, make_model(nodes, *ports, {**values, "flat": [-1, 96]})


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 3e-3)])
def test_folded_weights_are_computed_again(daemon, client, precision, tolerance):
    inputs = {"x": np.random.default_rng(0).random((3, 2, 4, 4), np.float32)}
    client.load("net", convolution(0)[1], precision=precision)
    reused = 0
    for seed in range(1, 9):
        values, model = convolution(seed)
        client.load("net", values if seed % 2 else model, precision=precision)
        assert_outputs_close(client.model("net").infer(inputs), reference(model)(inputs), tolerance)
        reused += daemon.model_report("net")["reused_plans"]
    assert reused > 0 and daemon.model_report("net")["precision"] == precision


def test_a_constant_that_shapes_the_plan_is_not_mistaken_for_a_weight(daemon, client):
    nodes = [node("Slice", "x start end axis", "y")]
    ports = [tensor("x", ["n", 8])], [tensor("y", ["n", 2])]
    client.load("net", make_model(nodes, *ports, {"start": [0], "end": [2], "axis": [1]}))
    x = np.arange(8, dtype=np.float32)[None]
    for start in (0, 0, 0, 0, 3, 5, 0):
        client.load("net", {"start": [start], "end": [start + 2]})
        assert client.model("net").infer({"x": x})["y"].tolist() == [[start, start + 1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ww": np.ones(1, np.float32)}, "no initializer is named 'ww'; the nearest of 3 is 'w'"),
        ({"b": None}, "initializer 'b' (float32 [8]) is missing"),
        ({"b": np.ones((1, WIDTH), np.float32)}, "expected float32 [8], got float32 [1, 8]"),
        ({"b": np.ones(WIDTH)}, "expected float32 [8], got float64 [8]"),
    ],
)
def test_one_wrong_tensor_refuses_the_whole_push(client, change, message):
    version = client.load("net", network(1))
    pushed = {name: value for name, value in (weights(2) | change).items() if value is not None}
    error = refusal(client.load, "net", pushed)
    assert error.status == "invalid" and message in error.message
    assert ask(client.model("net")) == (version, 1)


@pytest.mark.parametrize(
    ("name", "source", "settings", "message"),
    [
        ("net", b"", {}, "it has no graph"),
        ("net", weights(1), {}, "no model is named 'net'"),
        ("../net", network(1), {}, "no '/'"),
        (".", network(1), {}, "no '.' at its start"),
        ("", network(1), {}, "1 to 255 bytes"),
        ("n" * 256, network(1), {}, "1 to 255 bytes"),
        ("net", network(1), {"precision": "fp8"}, "got 'fp8'"),
        ("net", network(1), {"priority": 2}, "got 2"),
        ("net", network(1), {"keep_versions": 17}, "is 17, and the limit is 16"),
        ("net", network(1), {"batch_delay_us": 10**6 + 1}, "the limit is 1000000"),
        ("net", network(1), {"warm_up": "q=1x8"}, "warm-up call 1: no input is named 'q'"),
        ("net", network(1), {"warm_up": "1x8, 1x"}, "warm-up call 2: '1x' is not a shape"),
        ("net", network(1), {"warm_up": "1x9"}, "got float32 [1, 9]"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_refused_load_leaves_no_trace(client, name, source, settings, message):
    assert message in refusal(lambda: client.load(name, source, **settings)).message
    assert client.report("models")["models"] == []


def test_the_client_sends_external_data_from_the_files_folder_alone(client, tmp_path):
    (tmp_path / "in").mkdir()
    path = tmp_path / "in/net.onnx"
    onnx.save(network(5), path, save_as_external_data=True, location="data", size_threshold=0)
    assert (
        "which did not come with the model"
        in refusal(client.load, "net", path.read_bytes()).message
    )
    client.load("net", path)
    assert ask(client.model("net"))[1] == 5

    (tmp_path / "in/data").rename(tmp_path / "decoy")
    (tmp_path / "in/data").symlink_to(tmp_path / "decoy")
    assert "outside the model's folder" in refusal(client.load, "net", path).message
    assert refusal(client.load, "net", tmp_path / "absent.onnx").status == "not_found"


def test_the_client_sends_the_external_data_of_branches_and_attributes(start_daemon, tmp_path):
    def branch(value):
        weight = onnx.numpy_helper.from_array(np.full(4, value, np.float32), "w")
        nodes = [node("Constant", "", "c", value=weight), node("Add", "w c", "z")]
        return onnx.helper.make_graph(nodes, "branch", [], [tensor("z", [4])], [weight])

    choice = node("If", "b", "y", then_branch=branch(1), else_branch=branch(10))
    model = make_model([choice], [tensor("b", [], bool)], [tensor("y", [4])])
    options = {"location": "data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, **options)
    assert (tmp_path / "data").stat().st_size >= 4 * 16
    client = start_daemon().client
    client.load("net", tmp_path / "net.onnx")
    answers = [client.model("net").infer({"b": np.array(b)})["y"].tolist() for b in (True, False)]
    assert answers == [[2] * 4, [20] * 4]


def test_unloading_waits_for_the_calls_that_it_finds(daemon, client):
    client.load("net", network(3), batch_delay_us=200_000)
    socket_client = daemon.connect(shared_memory=False)
    with socket_client.queue() as queue:
        queue.submit(socket_client.model("net"), {"x": np.ones((1, WIDTH), np.float32)})
        socket_client.unload("net")
        assert queue.collect_all()[0]["y"][0, 0] == 18


def test_a_delayed_batch_leaves_when_it_is_full_or_its_time_is_up(daemon, client):
    client.load("net", network(1), batch_delay_us=300_000, max_batch=3)
    model, before = client.model("net"), daemon.model_report("net")["batches"]
    with client.queue() as queue:
        start = time.monotonic()
        for _ in range(4):
            queue.submit(model, {"x": np.ones((1, WIDTH), np.float32)})
        queue.collect_all()
    assert time.monotonic() - start >= 0.3
    assert 2 <= daemon.model_report("net")["batches"] - before < 4


def test_a_load_beats_the_configuration_and_a_push_keeps_its_settings(start_daemon, tmp_path):
    lines = ["[model net]", "precision = bf16", "max-batch = 5", "warm-up = 1x3x8, x=1x4x8"]
    (tmp_path / "gpud.ini").write_text("\n".join([*lines, "keep-versions = 3"]))
    model = network(1, ("n", "length", WIDTH))
    daemon = start_daemon(
        {"net": model, "other": network(1)}, flags=["--config", tmp_path / "gpud.ini"]
    )

    def settings(name="net"):
        report = daemon.model_report(name)
        return report["precision"], report["max_batch"], report["plans"], report["versions"]

    assert settings() == ("bf16", 5, 2, [1])
    assert settings("other")[0] == "fp32"
    daemon.client.load("net", model, precision="fp16", max_batch=7)
    daemon.client.load("net", weights(2), max_batch=9)
    assert settings() == ("fp16", 9, 2, [1, 2, 3])
    daemon.client.load("net", model)
    assert settings() == ("bf16", 5, 2, [2, 3, 4])


def test_a_load_that_does_not_fit_fails_with_the_numbers(start_daemon):
    daemon = start_daemon(flags=["--memory-limit", "3M"])
    daemon.client.load("net", network(1), max_batch=4)
    ports = [tensor("x", ["n", WIDTH])], [tensor("y", ["n", 2**17])]
    heavy = make_model([node("MatMul", "x w", "y")], *ports, {"w": np.ones((8, 2**17), np.float32)})
    used = daemon.client.report("status")["pool"]["used_bytes"]
    error = refusal(daemon.client.load, "net", heavy)
    assert error.status == "no_memory" and "need 4.0 MiB" in error.message
    assert ask(daemon.model("net")) == (1, 1)
    assert daemon.client.report("status")["pool"]["used_bytes"] == used


def test_the_first_versions_to_go_may_go_together(start_daemon):
    """Under a sanitizer, as with jemalloc, nothing else has made glibc set up its allocator."""
    for _ in range(20):
        daemon = start_daemon()
        for number in range(4):
            daemon.client.load("net", network(number), keep_versions=4)
        daemon.client.unload("net")
        assert daemon.client.report("status")["pool"]["used_bytes"] == 0
        daemon.stop()


def test_a_thousand_swaps_and_loads_leave_memory_where_it_began(start_daemon):
    daemon = start_daemon()
    client, model = daemon.client, network(1).SerializeToString()

    def churn(count):
        for mark in range(count):
            client.load("net", model)
            client.load("net", weights(mark))
            if mark % 2:
                client.unload("net")
        status = client.report("status")
        return status["pool"]["used_bytes"], status["pinned_bytes"]

    assert churn(2) == churn(1000) == (0, 0)
