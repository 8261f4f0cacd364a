"""/metrics and the health checks."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import GpudError, find_program, make_model, node, tensor
from harness.programs import PATIENCE_S, ROOT

RELU = make_model([node("Relu", "x", "y")], [tensor("x", ["n", 4])], [tensor("y", ["n", 4])])
LOOKUP = make_model(
    [node("Gather", "table i", "y")],
    [tensor("i", ["n"], np.int64)],
    [tensor("y", ["n", 2])],
    {"table": np.ones((3, 2), np.float32)},
)
ODD_NAME = 'a"b\\c\u00e8'


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    models = {"relu": RELU, "lookup": LOOKUP, ODD_NAME: RELU, os.fsdecode(b"latin\xe8"): RELU}
    return start_module_daemon(models, device=device, http=True)


def get(daemon, path):
    with contextlib.closing(http.client.HTTPConnection(daemon.http, timeout=PATIENCE_S)) as link:
        link.request("GET", path)
        response = link.getresponse()
        return response.status, response.headers["Content-Type"], response.read().decode()


def scrape(daemon):
    """Each sample's value, by its name and labels as they are written."""
    lines = get(daemon, "/metrics")[2].splitlines()
    pairs = [line.rsplit(" ", 1) for line in lines if not line.startswith("#")]
    return {sample: float(value) for sample, value in pairs}


@pytest.mark.skipif(not shutil.which("promtool"), reason="no promtool; ./run test installs it")
def test_promtool_accepts_the_metrics(daemon):
    daemon.model(ODD_NAME).infer({"x": np.ones((2, 4), np.float32)})
    status, content_type, text = get(daemon, "/metrics")
    assert (status, content_type) == (200, "text/plain; version=0.0.4; charset=utf-8")
    assert 'gpud_requests_total{model="a\\"b\\\\c\u00e8",outcome="ok"} 1\n' in text
    done = subprocess.run(
        ["promtool", "check", "metrics"], input=text.encode(), capture_output=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_counters_match_the_calls_made(daemon):
    before = scrape(daemon)
    for rows in (1, 2, 3, 40):
        daemon.model("relu").infer({"x": np.ones((rows, 4), np.float32)})
    daemon.model("lookup").infer({"i": np.array([2])})
    with pytest.raises(GpudError):
        daemon.model("lookup").infer({"i": np.array([3])})
    with pytest.raises(GpudError):
        daemon.connect(shared_memory=False).model("relu").infer({"x": np.ones(5, np.float32)})

    after = scrape(daemon)
    rise = {sample: after[sample] - before.get(sample, 0) for sample in after}
    assert {s: n for s, n in rise.items() if n and s.startswith("gpud_requests_total")} == {
        'gpud_requests_total{model="relu",outcome="ok"}': 4,
        'gpud_requests_total{model="relu",outcome="invalid"}': 1,
        'gpud_requests_total{model="lookup",outcome="ok"}': 1,
        'gpud_requests_total{model="lookup",outcome="invalid"}': 1,
    }
    assert rise['gpud_batches_total{model="relu"}'] == 4
    assert rise['gpud_batch_size_sum{model="relu"}'] == 46
    assert rise['gpud_batch_size_bucket{model="relu",le="2"}'] == 2
    assert rise['gpud_queue_duration_seconds_count{model="relu"}'] == 4
    assert rise['gpud_run_duration_seconds_count{model="relu"}'] == 4
    assert rise['gpud_run_duration_seconds_sum{model="relu"}'] > 0
    assert rise["gpud_connections"] == 1

    pool = daemon.client.report("status")["pool"]
    assert 0 < after["gpud_pool_used_bytes"] == pool["used_bytes"]
    assert after["gpud_pool_reserved_bytes"] == pool["reserved_bytes"]
    assert after["gpud_device_allocations_total"] == pool["device_allocations"]


def test_a_gpu_gives_its_readings(daemon, device):
    samples = scrape(daemon)
    assert any(s.startswith("gpud_info{") and f'device="{device}"' in s for s in samples)
    if device == "cuda":
        assert samples["gpud_device_memory_used_bytes"] > 0
        assert samples["gpud_device_memory_used_bytes"] < samples["gpud_device_memory_total_bytes"]
        assert 0 <= samples["gpud_device_utilization_ratio"] <= 1


def test_the_manual_lists_every_metric(daemon):
    manual = (ROOT / "docs" / "operating.md").read_text()
    names = re.findall(r"^# TYPE (\w+)", get(daemon, "/metrics")[2], re.MULTILINE)
    assert names
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("check", ["live", "ready"])
def test_health_checks_pass(daemon, check):
    status, content_type, body = get(daemon, f"/v2/health/{check}")
    assert (status, content_type, json.loads(body)) == (200, "application/json", {check: True})


@pytest.mark.threaded
def test_scrapes_overlap_calls_and_a_stalled_request(daemon):
    model, x = daemon.model("relu"), np.ones((1, 4), np.float32)
    sample = 'gpud_requests_total{model="relu",outcome="ok"}'
    before = scrape(daemon)[sample]

    def call_and_scrape(_):
        model.infer({"x": x})
        return scrape(daemon)[sample]

    host, port = daemon.http.split(":")
    with socket.create_connection((host, int(port))) as stalled, ThreadPoolExecutor(8) as threads:
        stalled.sendall(b"GET /metr")
        assert min(threads.map(call_and_scrape, range(100))) > before
    assert scrape(daemon)[sample] == before + 100


def test_a_port_that_is_taken_stops_the_start(daemon):
    path = daemon.folder / "second.sock"
    command = [find_program("gpud"), "--device", "cpu", "--socket", path, "--http", daemon.http]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 1
    assert f"cannot listen on {daemon.http}: Address already in use" in done.stderr
    assert not path.exists()
