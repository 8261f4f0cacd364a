"""The Open Inference Protocol over HTTP, by hand and with curl: formats, refusals and limits."""

import contextlib
import gzip
import json
import shutil
import signal
import socket
import subprocess
import zlib

import numpy as np
import pytest

import oip
from harness.programs import PATIENCE_S
from oip import MIB, assert_serves, dial, fetch, json_request
from survival import wait_until

INFER = "/v2/models/FP32/infer"
JSON_LENGTH = "Inference-Header-Content-Length"
LIMIT = 32 * MIB


@pytest.fixture(scope="module")
def daemon(start_module_daemon, tmp_path_factory):
    flags = oip.settings(tmp_path_factory.mktemp("oip"), request_limit=LIMIT)
    return start_module_daemon(oip.models(), http=True, flags=flags)


def head(path, length, *more):
    lines = [f"POST {path} HTTP/1.1", "Host: gpud", f"Content-Length: {length}", *more]
    return "\r\n".join([*lines, "", ""]).encode()


def whole(path, body, *more):
    text = json.dumps(body).encode()
    return head(path, len(text), *more) + text


def read_to_end(link):
    return b"".join(iter(lambda: link.recv(MIB), b""))


def assert_refused(reply, status, words):
    assert (reply.status, words in reply.json()["error"]) == (status, True), reply.body


@pytest.mark.skipif(not shutil.which("curl"), reason="no curl")
def test_curl(daemon):
    def curl(path, *options, stdin=None):
        command = ["curl", "-s", "--noproxy", "*", "-w", "\n%{http_code}", *options]
        done = subprocess.run(
            [*command, f"http://{daemon.http}{path}"],
            input=stdin,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
            check=True,
        )
        body, _, status = done.stdout.rpartition("\n")
        return int(status), json.loads(body)

    assert curl("/v2/health/ready") == (200, {"ready": True})
    assert curl(INFER, "-d", json.dumps(json_request([1, 2.5]) | {"id": "é"})) == (
        200,
        {
            "model_name": "FP32",
            "model_version": "1",
            "id": "é",
            "outputs": [{"name": "y", "datatype": "FP32", "shape": [2], "data": [1, 2.5]}],
        },
    )
    many = list(range(300_000))  # curl asks before it sends this much.
    status, reply = curl(INFER, "--compressed", "-d", "@-", stdin=json.dumps(json_request(many)))
    assert (status, reply["outputs"][0]["data"]) == (200, many)
    assert curl(INFER) == (405, {"error": "this path takes only POST"})
    assert curl("/v2/models/absent")[0] == 404
    status, index = curl("/v2/repository/index", "-d", '{"ready": true}')
    assert {entry["name"] for entry in index} == oip.models().keys() - {"broken"}


@pytest.mark.parametrize("datatype", oip.DATATYPES)
def test_json_carries_every_datatype_exactly(daemon, datatype):
    x = oip.extremes(datatype)
    reply = fetch(daemon.http, f"/v2/models/{datatype}/infer", json_request(x.tolist(), datatype))
    assert np.array(reply.json()["outputs"][0]["data"], x.dtype).tobytes() == x.tobytes()


def test_data_may_be_nested_and_come_first(daemon):
    body = """{"parameters": {"note": "\\"data\\": [", "data": [1]}, "inputs": [
        {"data" : [ [1, 2e0, 3],
                    [4, 5, -6.5] ], "name": "a", "shape": [2, 3], "datatype": "FP32"},
        {"name": "b", "shape": [2, 3], "datatype": "FP32", "data": [1,1,1,1,1,1]}],
        "outputs": [{"name": "sum"}], "id": null}"""
    (output,) = fetch(daemon.http, "/v2/models/pair/versions/1/infer", body).json()["outputs"]
    assert (output["shape"], output["data"]) == ([2, 3], [2, 3, 4, 5, 6, -5.5])


def test_a_body_without_json_is_the_only_input(daemon):
    x = np.float32([1, 2, 3]).tobytes()
    reply = fetch(daemon.http, INFER, x, {JSON_LENGTH: 0})
    assert reply.body[int(reply.headers[JSON_LENGTH]) :] == x
    assert_refused(fetch(daemon.http, INFER, x[:-1], {JSON_LENGTH: 0}), 400, "got 11")
    assert_refused(fetch(daemon.http, "/v2/models/pair/infer", x, {JSON_LENGTH: 0}), 400, "2 are")


@pytest.mark.parametrize(
    ("accepted", "encoding"),
    [("br, gzip", "gzip"), ("gzip;q=0.5, deflate", "deflate"), ("gzip;q=0", None), ("g", None)],
)
def test_the_reply_has_the_preferred_encoding(daemon, accepted, encoding):
    reply = fetch(daemon.http, INFER, json_request([7] * 1000), {"Accept-Encoding": accepted})
    assert reply.headers["Content-Encoding"] == encoding
    expand = {"gzip": gzip.decompress, "deflate": zlib.decompress, None: bytes}[encoding]
    assert json.loads(expand(reply.body))["outputs"][0]["data"] == [7] * 1000


@pytest.mark.parametrize(
    ("datatype", "data", "words"),
    [
        ("FP32", "[1]", "2 elements, and its data 1"),
        ("FP32", "[1, 2, 3]", "2 elements, and its data 3"),
        ("FP32", "[1, 2,]", "not a JSON array"),
        ("FP32", "[, 1, 2]", "not a JSON array"),
        ("FP32", "[1 2]", "not a JSON array"),
        ("FP32", "[[1][2]]", "not a JSON array"),
        ("FP32", "[[1, 2]", "not JSON"),
        ("FP32", "3", "expected an array"),
        ("FP32", '[1, "2"]', "element 1: expected FP32"),
        ("FP32", "[null, 1]", "got 'null'"),
        ("FP32", "[0x1, 1]", "got '0x1'"),
        ("FP32", "[1e39, 1]", "got '1e39'"),
        ("FP16", "[70000, 1]", "expected FP16"),
        ("INT8", "[128, 1]", "expected INT8"),
        ("INT32", "[1.5, 1]", "expected INT32"),
        ("INT64", "[9223372036854775808, 1]", "expected INT64"),
        ("UINT8", "[-1, 1]", "expected UINT8"),
        ("UINT64", "[-1, 1]", "expected UINT64"),
        ("UINT64", "[18446744073709551616, 1]", "expected UINT64"),
        ("BOOL", "[2, 1]", "expected BOOL"),
    ],
)
def test_wrong_data_is_refused(daemon, datatype, data, words):
    body = json.dumps(json_request("DATA", datatype, shape=[2])).replace('"DATA"', data)
    assert_refused(fetch(daemon.http, f"/v2/models/{datatype}/infer", body), 400, words)


ONE = json_request([1])
BINARY = json.dumps(json_request(None, shape=[1], parameters={"binary_data_size": 4})).encode()
GZIP = {"Content-Encoding": "gzip"}


@pytest.mark.parametrize(
    ("body", "headers", "status", "words"),
    [
        (b"", {}, 400, "not JSON"),
        (b"\xff", {}, 400, "not JSON"),
        (b"[" * 100_000, {}, 400, "not JSON"),
        (b"[]", {}, 400, 'expected an array as "inputs"'),
        ({"inputs": [3]}, {}, 400, 'input 0: expected a string as "name"'),
        ({"inputs": ONE["inputs"] * 2}, {}, 400, "given twice"),
        ({"inputs": ONE["inputs"] * 257}, {}, 400, "at most 256"),
        (ONE | {"outputs": [{"name": "z"}]}, {}, 400, "no output is named 'z'"),
        (ONE | {"outputs": [{"name": "y"}] * 2}, {}, 400, "twice"),
        (ONE | {"parameters": {"priority": -1}}, {}, 400, "'priority' must be"),
        (ONE | {"id": "x" * MIB}, {}, 413, "without its tensors' data"),
        (json_request([1], shape=[1] * 9), {}, 400, "at most 8 axes"),
        (json_request([1], shape=[-1]), {}, 400, "input 'x'"),
        (json_request([1], shape=[1 << 62, 4]), {}, 400, "input 'x'"),
        (json_request([1], shape=[LIMIT // 4]), {}, 400, "far fewer"),
        (json_request([1], shape=[LIMIT // 4 + 1]), {}, 413, "over the limit of 32.0 MiB"),
        (BINARY + b"123", {JSON_LENGTH: len(BINARY)}, 400, "3 bytes are left"),
        (BINARY + b"12345", {JSON_LENGTH: len(BINARY)}, 400, "1 bytes after the JSON"),
        (BINARY, {JSON_LENGTH: len(BINARY) + 1}, 400, "the body has"),
        (BINARY, {JSON_LENGTH: -1}, 400, "expected a number"),
        (ONE, {"Content-Encoding": "br"}, 501, "gzip or deflate"),
        (ONE, GZIP, 400, "expanding"),
        (gzip.compress(json.dumps(ONE).encode())[:-3], GZIP, 400, "ends too soon"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_requests_are_refused(daemon, body, headers, status, words):
    assert_refused(fetch(daemon.http, INFER, body, headers), status, words)
    assert_serves(daemon)


@pytest.mark.parametrize("name", ["FP32%00x", "..%2Fmodels%2FFP32", "FP32%2Fready", "%FF%0A", ""])
def test_a_name_is_only_a_name(daemon, name):
    assert_refused(fetch(daemon.http, f"/v2/models/{name}"), 404, "")


@pytest.mark.parametrize("form", ["plain", "chunked", "gzip"])
def test_the_limit_is_exact(daemon, form):
    def send(size):
        body = (
            json.dumps(ONE).replace("[1]}", f"[1{' ' * (size - len(json.dumps(ONE)))}]}}")
        ).encode()
        if form == "gzip":
            return fetch(daemon.http, INFER, gzip.compress(body, 1), GZIP)
        return fetch(daemon.http, INFER, iter([body]) if form == "chunked" else body)

    assert_refused(send(LIMIT + 1), 413, "over the limit of 32.0 MiB")
    assert send(LIMIT).json()["outputs"][0]["data"] == [1]


def test_outputs_over_the_limit_are_refused(daemon):
    reply = fetch(daemon.http, "/v2/models/wide/infer", json_request([[1]] * 33))
    assert_refused(reply, 413, "outputs of 33.0 MiB")


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (head(INFER, 1 << 40), 413),
        (head(INFER, LIMIT + 1, "Expect: 100-continue"), 413),
        (head(INFER, 2, "Content-Length: 3"), 400),
        (head(INFER, 2, "Transfer-Encoding: chunked"), 400),
        (head(INFER, 2, f"Padding: {'x' * 65536}"), 431),
    ],
    ids=["huge", "asks first", "two lengths", "length and chunks", "long header"],
)
def test_some_requests_are_refused_before_their_body(daemon, sent, status):
    with dial(daemon.http) as link:
        link.sendall(sent)
        assert link.recv(12) == f"HTTP/1.1 {status}".encode()
    assert_serves(daemon)


def test_stalled_and_deaf_clients_hold_up_nobody(daemon):
    wide = json_request([[1]] * 16) | {"parameters": {"binary_data_output": True}}
    with contextlib.ExitStack() as stack:
        for sent in [b"", b"POST /v2", head(INFER, LIMIT) + b"{"] * 100:
            stack.enter_context(dial(daemon.http)).sendall(sent)
        deaf = stack.enter_context(dial(daemon.http))
        before = oip.outcomes(daemon, "wide", "ok")
        deaf.sendall(whole("/v2/models/wide/infer", wide) * 100)
        assert deaf.recv(12) == b"HTTP/1.1 200"
        assert_serves(daemon)
        assert oip.outcomes(daemon, "wide", "ok") - before <= 2


def test_stalled_uploads_are_bounded_and_leave_room_for_small_requests(daemon):
    large = bytes(4 * MIB)
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            link = stack.enter_context(dial(daemon.http))
            link.sendall(head(INFER, LIMIT) + bytes(LIMIT - 1))

        def is_refused():
            return fetch(daemon.http, INFER, bytes(LIMIT), {JSON_LENGTH: 0}).status == 503

        assert wait_until(is_refused)
        assert_serves(daemon)
    assert wait_until(lambda: fetch(daemon.http, INFER, large, {JSON_LENGTH: 0}).status == 200)


@pytest.mark.parametrize("only_its_side", [False, True])
def test_a_client_that_closes_cancels_its_request(daemon, only_its_side):
    batches = daemon.model_report("slow")["batches"]
    cancelled = oip.outcomes(daemon, "slow", "cancelled")
    with dial(daemon.http) as link:
        link.sendall(head("/v2/models/slow/infer", LIMIT, f"{JSON_LENGTH}: 0") + bytes(LIMIT))
        assert wait_until(lambda: daemon.model_report("slow")["batches"] > batches)
        if only_its_side:
            link.shutdown(socket.SHUT_WR)
            assert link.recv(12) == b"HTTP/1.1 503"
    assert wait_until(lambda: oip.outcomes(daemon, "slow", "cancelled") > cancelled)
    assert_serves(daemon)


def test_an_upload_that_breaks_off_is_dropped_long_before_it_would_have_stalled(daemon):
    with contextlib.ExitStack() as stack:
        with daemon.paused():
            link = stack.enter_context(dial(daemon.http))
            link.sendall(head(INFER, 1000) + b"{")
            link.shutdown(socket.SHUT_WR)
        link.settimeout(30)
        assert read_to_end(link) == b""


def test_a_large_json_body_is_not_parsed_by_the_loop(daemon):
    def loop_and_all_ticks():
        paths = (f"/proc/{daemon.pid}/task/{daemon.pid}/stat", f"/proc/{daemon.pid}/stat")
        with open(paths[0]) as loop, open(paths[1]) as process:
            return np.array([int(f.read().rpartition(")")[2].split()[11]) for f in (loop, process)])

    count = 2_000_000
    body = json.dumps(json_request("DATA", shape=[count]))
    body = body.replace('"DATA"', "[" + "0.3," * (count - 1) + "0.3]")
    before = loop_and_all_ticks()
    assert fetch(daemon.http, INFER, body).body.count(b"0.300000012") == count
    loop, everything = loop_and_all_ticks() - before
    assert loop < everything / 4


def test_a_stop_finishes_what_has_begun(start_daemon):
    daemon = start_daemon({"FP32": oip.echo(np.float32)}, http=True)
    sent = whole(INFER, ONE, "Expect: 100-continue")
    with dial(daemon.http) as link, dial(daemon.http) as idle:
        link.sendall(sent[: sent.index(b"{")])
        assert link.recv(100).startswith(b"HTTP/1.1 100")
        daemon.send_signal(signal.SIGTERM)
        assert wait_until(lambda: "stopping" in daemon.log())
        link.sendall(sent[sent.index(b"{") :])
        reply = read_to_end(link)
        assert read_to_end(idle) == b""
    assert reply.startswith(b"HTTP/1.1 200")
    assert b"Connection: close" in reply
    assert daemon.process.wait(PATIENCE_S) == 0
    daemon.kill()


def test_a_stop_answers_the_connections_that_wait_to_be_accepted(start_daemon):
    daemon = start_daemon({"FP32": oip.echo(np.float32)}, http=True)
    with contextlib.ExitStack() as stack:
        with daemon.paused():
            links = [stack.enter_context(dial(daemon.http)) for _ in range(100)]
            for link in links:
                link.sendall(whole(INFER, ONE))
            daemon.send_signal(signal.SIGTERM)
        assert [link.recv(12) for link in links] == [b"HTTP/1.1 200"] * len(links)
    assert daemon.process.wait(PATIENCE_S) == 0
    daemon.kill()
