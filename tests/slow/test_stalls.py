"""HTTP's and gRPC's limit on stalls. It takes over a minute, which is too long for ./run test.

PATH=build/bin:$PATH pytest tests/slow/test_stalls.py
"""

import struct

import grpc
import numpy as np

import oip
from harness import Daemon
from oip import MIB
from survival import STICKS, doubler, wait_until
from test_oip_grpc import RST_STREAM, Link, infer, request
from test_oip_http import head, read_to_end

PAST_THE_LIMIT_S = 63


def test_a_client_that_stalls_is_dropped_and_one_that_is_held_back_is_not():
    daemon = Daemon({"net": doubler()}, program="gpud-faulty", http=True, grpc=True)
    with daemon, grpc.insecure_channel(daemon.grpc) as channel:

        def start(size):
            return infer(channel).future(request("net", np.full((size // 4, 1), STICKS)))

        # The first fills the connection's memory, and the next fill its flow-control window.
        calls = [start(64 * MIB)]
        assert wait_until(lambda: daemon.model_report("net")["batches"])
        calls += [start(5 * MIB) for _ in range(5)]
        assert not wait_until(lambda: any(call.done() for call in calls), 1)
        calls.append(start(4))

        with Link(daemon) as stalled_grpc, oip.dial(daemon.http) as stalled_http:
            stalled_grpc.open("ModelInfer")
            stalled_grpc.write(struct.pack(">BI", 0, 100) + b"some")
            stalled_http.sendall(head("/v2/models/net/infer", 100) + b"{")
            ended = wait_until(lambda: any(call.done() for call in calls), PAST_THE_LIMIT_S)
            assert not ended, [call.exception() for call in calls if call.done()]
            assert stalled_grpc.read_until(RST_STREAM) == (8).to_bytes(4)  # CANCEL
            assert read_to_end(stalled_http) == b""
        daemon.kill()
