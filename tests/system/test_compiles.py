"""Compilers and the memory for plans are shared by all clients and models."""

import numpy as np
import pytest

from harness import GpudError, make_model, node, tensor
from survival import doubler, wait_until

MIB = 1 << 20


def chain(nodes):
    """Each value of `size` needs a compile, which takes longer the more nodes there are. An input
    of any rank keeps the load from trying one."""
    steps = [node("Tanh", f"v{i}", f"v{i + 1}") for i in range(nodes)]
    inputs = [tensor("x", None), tensor("size", [1], np.int64)]
    return make_model([node("Expand", "x size", "v0"), *steps], inputs, [tensor(f"v{nodes}", None)])


def of_size(size):
    return {"x": np.zeros(1, np.float32), "size": np.array([size])}


def pairs():
    """A long call needs much memory for activations."""
    nodes = [node("MatMul", "x across", "all"), node("MatMul", "all x", "y")]
    turn = node("Transpose", "x", "across")
    return make_model([turn, *nodes], [tensor("x", ["t", "k"])], [tensor("y", ["t", "k"])])


@pytest.fixture
def start_with(start_daemon, tmp_path):
    def start(models, setting):
        (tmp_path / "gpud.ini").write_text(f"[device]\n{setting}\n")
        return start_daemon(models, flags=["--config", tmp_path / "gpud.ini"], http=True)

    return start


def test_a_compile_has_a_time_limit_and_its_failure_is_remembered(start_with):
    daemon = start_with({"slow": chain(20000)}, "compile-timeout = 0.001")
    counts = []
    for _ in range(2):
        with pytest.raises(GpudError, match="longer than the compile-timeout"):
            daemon.model("slow").infer(of_size(3))
        counts.append(daemon.model_report("slow")["compiles"])
    assert counts[0] == counts[1]


def test_an_abandoned_compile_is_cancelled_until_its_caller_has_insisted(start_daemon):
    daemon = start_daemon({"slow": chain(30000)})
    for attempt in range(3):
        before = daemon.model_report("slow")["compile_us"]
        with pytest.raises(GpudError, match="deadline"):
            daemon.model("slow").infer(of_size(3), timeout_s=0.02)
        assert wait_until(lambda us=before: daemon.model_report("slow")["compile_us"] > us)
        if attempt < 2:
            assert daemon.model_report("slow")["plans"] == 0
    assert wait_until(lambda: daemon.model_report("slow")["plans"] == 1)


def test_clients_that_send_new_shapes_do_not_starve_another(start_daemon):
    daemon = start_daemon({"net": chain(3000)})
    first, second = daemon.connect(), daemon.connect()
    with first.queue() as one, second.queue() as other:
        for size in range(2, 32):
            one.submit(first.model("net"), of_size(size))
            other.submit(second.model("net"), of_size(100 + size))
        before = daemon.model_report("net")["compiles"]
        daemon.model("net").infer(of_size(1000))
        assert daemon.model_report("net")["compiles"] - before < 15
        assert len(one.collect_all() + other.collect_all()) == 60


def test_an_idle_plan_gives_its_memory_to_another_model(start_with):
    daemon = start_with({"long": pairs()}, "memory-limit = 80M")
    call = {"x": np.ones((2900, 64), np.float32)}
    assert (daemon.model("long").infer(call)["y"] == 2900 * 64).all()
    daemon.client.load("small", doubler())  # It must not keep the long call's activations.
    weights = {"w": np.ones((1, 50 * MIB // 4), np.float32)}
    ports = [tensor("at", [1], np.int64)], [tensor("y", [1, 1])]
    daemon.client.load("large", make_model([node("Gather", "w at", "y", axis=1)], *ports, weights))
    assert daemon.metric("gpud_plan_evictions_total") == 1

    # Idle weights leave too, and come back at their next call.
    assert (daemon.model("long").infer(call)["y"] == 2900 * 64).all()
    assert daemon.model_report("large")["weight_bytes"] == 0
    assert daemon.model("large").infer({"at": np.array([5])})["y"] == 1


def test_plans_keep_to_a_budget_of_host_memory(start_with):
    daemon = start_with({"a": chain(500), "b": chain(500)}, "plan-host-limit = 1M")
    for size in range(2, 22):
        for name in "ab":
            assert daemon.model(name).infer(of_size(size))["v500"].shape == (size,)
    assert wait_until(lambda: 0 < daemon.metric("gpud_plan_host_bytes") <= MIB)
    assert daemon.metric("gpud_plan_evictions_total") > 0
