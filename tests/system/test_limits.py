"""Each stated limit admits what is at it, and refuses one more by name."""

import select

import numpy as np
import onnx
import pytest

from harness import Client, GpudError, make_model, node, refusal, tensor
from harness.frames import HEADER, HELLO, OPEN_MODEL, Connection, field, frame, infer
from harness.programs import PATIENCE_S
from survival import wait_until
from test_daemon import X, added, adder

MESSAGE_BYTES, PAYLOAD_BYTES = 2**18, 2**30
NOT_FOUND, TIMEOUT = 2, 6


def wide(inputs, outputs):
    nodes = [node("Neg", f"x{i % inputs}", f"y{i}") for i in range(outputs)]
    return make_model(
        nodes,
        [tensor(f"x{i}", [1, 4]) for i in range(inputs)],
        [tensor(f"y{i}", [1, 4]) for i in range(outputs)],
    )


def of_rank(rank):
    return make_model([node("Neg", "x", "y")], [tensor("x", [1] * rank)], [tensor("y", [1] * rank)])


def nested(depth):
    """Functions that call functions, since Python's protobuf cannot nest branches so deeply."""
    model = make_model(
        [onnx.helper.make_node(f"f{depth}", ["x"], ["y"], domain="local")],
        [tensor("x", [1, 4])],
        [tensor("y", [1, 4])],
    )
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    for level in range(1, depth + 1):
        op, domain = (f"f{level - 1}", "local") if level > 1 else ("Neg", "")
        body = [onnx.helper.make_node(op, ["a"], ["b"], domain=domain)]
        model.functions.append(
            onnx.helper.make_function("local", f"f{level}", ["a"], ["b"], body, model.opset_import)
        )
    return model


MODELS = {
    "inputs": (wide(256, 256), wide(257, 256), "256"),
    "outputs": (wide(1, 256), wide(1, 257), "256"),
    "rank": (of_rank(8), of_rank(9), "8"),
    "nesting": (nested(32), nested(33), "nest more than 32 deep"),
}


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    models = {f"{name}-at": at for name, (at, _, _) in MODELS.items()}
    models |= {f"{name}-past": past for name, (_, past, _) in MODELS.items()}
    return start_module_daemon({"net": adder(1), **models})


@pytest.mark.parametrize("name", MODELS)
def test_a_model_at_a_limit_runs_and_one_past_it_is_refused(daemon, name):
    assert MODELS[name][2] in refusal(daemon.model, f"{name}-past").message
    model = daemon.model(f"{name}-at")
    answers = model.infer({port.name: np.ones(port.shape, np.float32) for port in model.inputs})
    assert all((answer == -1).all() for answer in answers.values())


def test_the_size_of_a_frame_is_judged_by_its_header(daemon):
    overhead = len(frame(OPEN_MODEL, field(1, b"n" * 20_000))) - HEADER.size - 20_000
    largest = frame(OPEN_MODEL, field(1, b"n" * (MESSAGE_BYTES - overhead)))
    assert len(largest) == HEADER.size + MESSAGE_BYTES
    for header, limit in (
        (HEADER.pack(MESSAGE_BYTES + 1, 0, 0), b"limit of 256 KiB"),
        (HEADER.pack(0, 0, PAYLOAD_BYTES + 1), b"limit of 1.0 GiB"),
    ):
        with Connection(daemon) as connection:
            connection.greet()
            assert connection.ask(largest)[0][2] == NOT_FOUND
            assert limit in connection.ask(header)[0][3]
    assert added(daemon.client, "net") == 1


def test_all_payloads_together_have_a_limit_that_small_calls_get_past(start_daemon, tmp_path):
    (tmp_path / "gpud.ini").write_text("[server]\npayload-limit = 16M\n")
    ports = [tensor("x", ["n", 1024])], [tensor("y", ["n", 1024])]
    net = make_model([node("Neg", "x", "y")], *ports)
    daemon = start_daemon({"net": net}, flags=["--config", tmp_path / "gpud.ini"])
    model = daemon.connect(shared_memory=False).model("net")

    def mib(size):
        return np.ones((int(256 * size), 1024), np.float32)

    def outcome(size):
        try:
            assert (model.infer({"x": mib(size)})["y"] == -1).all()
        except GpudError as error:
            assert "the payload-limit is 16" in error.message
            return error.status
        return "ok"

    assert [outcome(size) for size in (8, 8.25, 40, 8)] == ["ok", "busy", "no_memory", "ok"]
    with Connection(daemon) as stalled, Connection(daemon) as boaster:
        boaster.greet()
        boaster.sendall(HEADER.pack(0, 0, PAYLOAD_BYTES))
        assert outcome(8) == "ok"
        stalled.greet()
        stalled.sendall(infer(mib(16))[:-1])
        assert wait_until(lambda: outcome(0.5) == "busy", PATIENCE_S)
        assert [outcome(size) for size in (8, 0.25)] == ["busy", "ok"]
    assert wait_until(lambda: outcome(8) == "ok", PATIENCE_S)
    with Connection(daemon) as deaf:
        deaf.greet()
        deaf.sendall(infer(mib(8)))
        assert select.select([deaf], [], [], PATIENCE_S)[0]
        assert outcome(6) == "busy"
        assert deaf.reply()[1] == (-mib(8)).tobytes()
        assert outcome(8) == "ok"


def test_a_stranger_may_send_no_payload_and_gets_one_hello(daemon):
    with Connection(daemon) as connection:
        assert b"has no payload" in connection.ask(HEADER.pack(0, 0, 1))[0][3]
    with Connection(daemon) as connection:
        assert b"expected protocol" in connection.ask(frame(HELLO))[0][3]
        assert connection.has_ended()


def test_one_connection_too_many_is_refused_and_a_silent_one_gives_way(start_daemon, tmp_path):
    (tmp_path / "gpud.ini").write_text("[server]\nconnection-limit = 3\n")
    daemon = start_daemon({"net": adder(1)}, flags=["--config", tmp_path / "gpud.ini"])
    with Connection(daemon) as silent, Client(daemon.socket) as third:
        for _ in range(20):
            error = refusal(Client, daemon.socket)
            assert error.status == "busy"
            assert "3 connections, which is its connection-limit" in error.message
        assert added(third, "net") == 1
        reply, _ = silent.reply()
        assert (reply[2], reply[3]) == (TIMEOUT, b"no Hello came within 10 s")
        assert silent.has_ended()
        assert daemon.connect().model("net").infer({"x": X})["y"][0, 0] == 2
