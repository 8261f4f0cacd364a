"""Two daemons behind HAProxy, with the configuration that is shipped."""

import contextlib
import http.client
import json
import re
import shutil
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oip
from harness import free_address
from harness.programs import PATIENCE_S, ROOT
from survival import wait_until

triton = pytest.importorskip("tritonclient.grpc")

HAPROXY = shutil.which("haproxy") or shutil.which("/usr/sbin/haproxy")
pytestmark = pytest.mark.skipif(not HAPROXY, reason="no haproxy")


class Balancer:
    def __init__(self, folder, daemons):
        self.address, self.certificate = free_address(), folder / "gpud.pem"
        make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=gpud"
        files = ["-out", self.certificate, "-keyout", f"{self.certificate}.key"]
        names = ["-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run([*make.split(), *files, *names], check=True, capture_output=True)

        places = {":8443": self.address, "/etc/haproxy/gpud.pem": str(self.certificate)}
        for i, daemon in enumerate(daemons):
            places |= {f"127.0.0.1:80{i}0": daemon.http, f"127.0.0.1:80{i}1": daemon.grpc}
        text = (ROOT / "configs" / "haproxy.cfg").read_text()
        text = re.sub("|".join(places), lambda found: places[found[0]], text)
        self.config = folder / "haproxy.cfg"
        self.config.write_text(re.sub(r"(?m)^ +(log|user|group) .*$", "", text))

    def connect(self):
        context = ssl.create_default_context(cafile=self.certificate)
        link = http.client.HTTPSConnection(self.address, timeout=PATIENCE_S, context=context)
        return contextlib.closing(link)

    def status_of(self, method, path):
        with contextlib.suppress(ConnectionRefusedError), self.connect() as link:
            link.request(method, path)
            return link.getresponse().status

    @contextlib.contextmanager
    def http_caller(self):
        def call(x):
            link.request("POST", "/v2/models/net/infer", json.dumps(oip.json_request(x.tolist())))
            reply = link.getresponse()
            body = reply.read()
            assert reply.status == 200, body
            return json.loads(body)["outputs"][0]["data"]

        with self.connect() as link:
            yield call

    @contextlib.contextmanager
    def grpc_caller(self):
        def call(x):
            inputs = [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]
            return client.infer("net", inputs).as_numpy("y")

        trust = {"ssl": True, "root_certificates": self.certificate}
        with triton.InferenceServerClient(self.address, **trust) as client:
            yield call


@pytest.fixture
def daemons(start_daemon):
    return [start_daemon({"net": oip.echo(np.float32)}, http=True, grpc=True) for _ in range(2)]


@pytest.fixture
def balancer(daemons, tmp_path):
    made = Balancer(tmp_path, daemons)
    with oip.running(HAPROXY, "-db", "-f", made.config, log=tmp_path / "log"):
        assert wait_until(lambda: made.status_of("GET", "/v2/health/ready") == 200)
        yield made


def requests_of(daemon):
    return daemon.model_report("net")["requests"]


@pytest.mark.parametrize("caller", [Balancer.http_caller, Balancer.grpc_caller])
def test_one_connection_reaches_both_daemons(daemons, balancer, caller):
    with caller(balancer) as call:
        for size in [1] * 9 + [100_000]:
            x = np.arange(size, dtype=np.float32)
            np.testing.assert_array_equal(call(x), x)
    assert min(map(requests_of, daemons)) >= 3
    assert balancer.status_of("POST", "/v2/%72epository/models/net/unload") == 403


@pytest.mark.threaded
def test_stopping_a_daemon_under_load_loses_no_request(daemons, balancer):
    done = threading.Event()

    def call_until_done(caller, size):
        x = np.arange(size, dtype=np.float32)
        with caller(balancer) as call:
            while not done.is_set():
                x += 1
                np.testing.assert_array_equal(call(x), x)

    def await_calls(daemon):
        goal = requests_of(daemon) + 200
        assert wait_until(lambda: requests_of(daemon) > goal or any(c.done() for c in callers))

    with ThreadPoolExecutor(12) as threads:
        kinds = (Balancer.http_caller, Balancer.grpc_caller)
        sizes = (1, 1, 1, 8, 8, 5000)
        callers = [threads.submit(call_until_done, k, size) for k in kinds for size in sizes]
        try:
            for stopped, other in (daemons, reversed(daemons)):
                await_calls(stopped)
                stopped.stop()
                await_calls(other)
                stopped.start()
                await_calls(stopped)
        finally:
            done.set()
        for caller in callers:
            caller.result()
