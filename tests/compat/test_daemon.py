"""Today's daemon offers a release's flags, keys, routes, gRPC methods, metrics and JSON fields.

What to expect is taken from the release: its help, its sample configuration, the strings in its
program, and its answers.
"""

import contextlib
import grp
import http.client
import json
import os
import re

import grpc
import pytest
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2, service_pb2_grpc

from builds import run
from harness import free_address
from harness.device import DeviceTensor
from harness.programs import PATIENCE_S
from samples import WIDTH, lost_fields, scaler, unsupported

ROW = [1.0, 2.0, 3.0, 4.0]
INPUT = {"name": "x", "datatype": "FP32", "shape": [1, WIDTH]}


def flags(build):
    return set(re.findall(r"^ +(?:-\w, )?--([\w-]+)", run(build.gpud, "--help"), re.M))


def strings(build, pattern):
    """The C strings of the daemon that match. It is not optimised, so each is stored whole."""
    found = re.findall(rb"(?<=\0)(%s)(?=\0)" % pattern.encode(), build.gpud.read_bytes())
    return sorted({text.decode() for text in found})


def sample_settings(release, daemon):
    """Every key of the release's sample file, by section, with paths and ports of the test's."""
    (daemon.folder / "token-file").write_text("a-token-for-these-tests")
    own = {
        "socket": daemon.socket,
        "device": "cpu",
        "admin-group": grp.getgrgid(os.getgid()).gr_name,
        "warm-up": "x=2x4",
    }
    sections = {}
    text = (release.source / "configs/gpud.ini").read_text()
    for heading, key, value in re.findall(r"^#?(?:(\[.*\])|([\w-]+) = (.*))$", text, re.M):
        if heading:
            section = sections[heading] = {}
        elif value.startswith("/"):
            section[key] = own.get(key, daemon.folder / key)
        else:
            section[key] = free_address() if re.search(r":\d+$", value) else own.get(key, value)
    return sections


def test_every_flag_is_still_offered(release, today):
    assert {"models", "help"} <= flags(release)
    assert flags(release) - flags(today) == set()
    assert run(today.gpud, "--version").split()[0] == run(release.gpud, "--version").split()[0]


@pytest.mark.parametrize("form", ["file", "--flag value", "--flag=value"])
def test_every_key_and_flag_is_still_accepted(release, today, form):
    def start(build):
        daemon = build.daemon({"ranker": scaler(2)})
        sections = sample_settings(release, daemon)
        if form == "file":
            lines = []
            for heading, keys in sections.items():
                lines += [heading, *(f"{key} = {value}" for key, value in keys.items())]
            (daemon.folder / "gpud.ini").write_text("\n".join([*lines, ""]))
            daemon.flags = ["--config", daemon.folder / "gpud.ini"]
        else:
            values = sections["[server]"] | sections["[device]"]
            pairs = [(f"--{f}", values[f]) for f in flags(release) - {"config", "help", "version"}]
            joined = [f"{flag}={value}" for flag, value in pairs]
            daemon.flags = joined if "=" in form else [word for pair in pairs for word in pair]
        with daemon:
            model, pool = daemon.model_report("ranker"), daemon.client.report("status")["pool"]
        return model["precision"], pool["limit_bytes"], form == "file" and model["max_batch"]

    assert start(today) == start(release)


@contextlib.contextmanager
def used_daemon(build):
    """It has a failed model, a served call and a client with memory, so that reports are full."""
    models = {"net": scaler(2), "broken": unsupported()}
    with build.daemon(models, http=True, grpc=True) as daemon, DeviceTensor(daemon.client, 1024):
        assert fetch(daemon, "POST", "v2/models/net/infer")[0] == 200
        yield daemon


def fetch(daemon, method, path):
    """Returns the status and the body, which is parsed if it is JSON."""
    request = {"id": "1", "inputs": [INPUT | {"data": ROW}]} if path.endswith("/infer") else {}
    with contextlib.closing(http.client.HTTPConnection(daemon.http, timeout=PATIENCE_S)) as link:
        link.request(method, f"/{path}", json.dumps(request) if method == "POST" else None)
        reply = link.getresponse()
        body = reply.read().decode()
    is_json = reply.headers["Content-Type"] == "application/json"
    return reply.status, json.loads(body) if is_json else body


def unload_last(name):
    """A sorting key, since the other calls need the model and its first version."""
    return "unload" in name.lower(), "load" in name.lower()


@pytest.mark.parametrize("topic", ["status", "models"])
def test_reports_keep_their_fields(release, today, topic):
    with used_daemon(release) as old, used_daemon(today) as new:
        assert lost_fields(old.client.report(topic), new.client.report(topic)) == []


def test_http_routes_keep_their_statuses_and_fields(release, today):
    routes = sorted(strings(release, r"v2(?:/[\w{}/]+)?"), key=unload_last)
    assert {"v2", "v2/models/{model}/versions/{version}/infer"} <= set(routes)
    with used_daemon(release) as old, used_daemon(today) as new:
        for route in routes:
            for model in ("net", "absent"):
                for method in ("GET", "POST"):
                    path = route.format(model=model, version=1)
                    old_status, promised = fetch(old, method, path)
                    # A later daemon may implement what the release refused.
                    if old_status not in (405, 501):
                        status, found = fetch(new, method, path)
                        lost = lost_fields(promised, found)
                        assert (status, lost) == (old_status, []), f"{method} /{path}"


def call_grpc(daemon, name):
    """Calls a method as Triton's client does, and returns the fields of its reply that are set."""
    method = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name[name]
    fields = {}
    if "Infer" in name:
        fields = {"model_name": "net", "inputs": [INPUT | {"contents": {"fp32_contents": ROW}}]}
    elif name.startswith("RepositoryModel"):
        fields = {"model_name": "net"}
    elif name.startswith("Model"):
        fields = {"name": "net"}
    request = getattr(service_pb2, method.input_type.name)(**fields)
    with grpc.insecure_channel(f"unix:{daemon.grpc_socket}") as channel:
        call = getattr(service_pb2_grpc.GRPCInferenceServiceStub(channel), name)
        if "Stream" in name:
            return [MessageToDict(reply) for reply in call(iter([request]), timeout=PATIENCE_S)]
        return MessageToDict(call(request, timeout=PATIENCE_S))


def test_grpc_methods_keep_their_fields(release, today):
    paths = strings(release, r"/inference\.GRPCInferenceService/\w+")
    names = sorted((path.rpartition("/")[2] for path in paths), key=unload_last)
    assert "ModelInfer" in names
    with used_daemon(release) as old, used_daemon(today) as new:
        for name in names:
            assert lost_fields(call_grpc(old, name), call_grpc(new, name)) == [], name


def metrics(daemon):
    """The families with their types, and the samples' names with each of their labels."""
    text = fetch(daemon, "GET", "metrics")[1]
    found = set(re.findall(r"^# TYPE (.*)", text, re.M))
    for name, labels in re.findall(r"^(\w+)(\{.*\})? ", text, re.M):
        found.add(name)
        for label, value in re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', labels):
            # Queries select by the values of these two. The others' vary from run to run.
            found.add(f"{name} {label}={value if label in ('outcome', 'le') else ''}")
    return found


def test_metrics_keep_their_names_types_and_labels(release, today):
    with used_daemon(release) as old, used_daemon(today) as new:
        promised = metrics(old)
        assert {"gpud_requests_total counter", "gpud_client_tensor_bytes pid="} <= promised
        assert sorted(promised - metrics(new)) == []


def test_metrics_of_a_gpu_keep_their_names(release, today):
    """A daemon on the CPU does not show these, so their names are sought in its program."""
    names = strings(release, r"gpud_device_\w+_(?:bytes|ratio|watts|celsius)")
    assert "gpud_device_power_watts" in names
    program = today.gpud.read_bytes()
    assert [name for name in names if f"{name}\0".encode() not in program] == []
