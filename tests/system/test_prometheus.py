"""The dashboard and the alert rules, against a real Prometheus that scrapes a busy daemon."""

import json
import math
import re
import shutil
import urllib.parse

import numpy as np
import pytest

import oip
from harness import free_address
from harness.programs import ROOT
from survival import wait_until

CONFIGS = ROOT / "configs"
VARIABLES = {"$instance": ".*", "$model": ".*", "$__rate_interval": "1m"}
GPU_ONLY = {
    "gpud_device_utilization_ratio",
    "gpud_device_power_watts",
    "gpud_device_temperature_celsius",
}

pytestmark = pytest.mark.skipif(not shutil.which("prometheus"), reason="no prometheus")


def ask(prometheus, path, **parameters):
    reply = oip.fetch(prometheus, f"/api/v1/{path}?{urllib.parse.urlencode(parameters)}").json()
    assert reply["status"] == "success", (parameters, reply)
    return reply["data"]


def values(prometheus, query):
    return [float(each["value"][1]) for each in ask(prometheus, "query", query=query)["result"]]


def rules(prometheus):
    return [rule for group in ask(prometheus, "rules")["groups"] for rule in group["rules"]]


def assert_has_data(prometheus, query, device):
    found = values(prometheus, query)
    if device == "cuda" or not GPU_ONLY & set(re.findall(r"\w+", query)):
        assert found and all(map(math.isfinite, found)), (query, found)


@pytest.fixture(scope="module")
def prometheus(start_module_daemon, device, tmp_path_factory):
    """It also scrapes a daemon that has stopped. One request in two times out."""
    daemon = start_module_daemon({"slow": oip.models()["slow"]}, device=device, http=True)
    folder, address = tmp_path_factory.mktemp("prometheus"), free_address()
    job = {"job_name": "gpud", "static_configs": [{"targets": [daemon.http, free_address()]}]}
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "200ms"},
        "rule_files": [str(CONFIGS / "alerts.yml")],
        "scrape_configs": [job],
    }
    (folder / "config").write_text(json.dumps(config))
    flags = [f"--config.file={folder / 'config'}", f"--storage.tsdb.path={folder / 'data'}"]
    late = oip.json_request(np.ones((20_000, 1)).tolist()) | {"parameters": {"timeout": 1}}

    def has_seen_load():
        for request, status in ((oip.json_request([[1]]), 200), (late, 503)):
            assert oip.fetch(daemon.http, "/v2/models/slow/infer", request).status == status
        return values(address, "sum(rate(gpud_batches_total[1m])) > 0")

    with oip.running("prometheus", *flags, f"--web.listen-address={address}", log=folder / "log"):
        assert wait_until(lambda: oip.answers(address, "/-/ready"))
        assert wait_until(lambda: values(address, "gpud_info"))
        assert wait_until(has_seen_load)
        yield address


def test_every_query_of_the_dashboard_has_data(prometheus, device):
    dashboard = json.loads((CONFIGS / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(queries) >= len(dashboard["panels"]) > 0
    for query in queries:
        assert_has_data(prometheus, re.sub(r"\$\w+", lambda v: VARIABLES[v[0]], query), device)
    for variable in dashboard["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert ask(prometheus, f"label/{label}/values", **{"match[]": metric})


def test_every_alert_watches_data_and_the_right_ones_are_raised(prometheus, device):
    assert len(rules(prometheus)) == (CONFIGS / "alerts.yml").read_text().count("- alert:")
    for rule in rules(prometheus):
        watched = re.fullmatch(r"(.*) (>|==) [\d.]+", rule["query"])[1]
        assert_has_data(prometheus, watched, device)

    expected = {"GpudDown", "GpudOverloaded"} | ({"GpudOnCpu"} if device == "cpu" else set())
    assert wait_until(lambda: expected <= {r["name"] for r in rules(prometheus) if r["alerts"]})
    for rule in rules(prometheus):
        assert rule["health"] == "ok", rule
        assert rule["name"] in {*expected, "GpudQueueIsSlow"} or not rule["alerts"], rule
        assert "error" not in str(rule["alerts"]), rule


def test_the_metrics_that_need_a_gpu_are_spelled_as_the_daemon_spells_them():
    source = (ROOT / "daemon" / "server" / "metrics.c").read_text()
    assert all(f'"{name}"' in source for name in GPU_ONLY)
