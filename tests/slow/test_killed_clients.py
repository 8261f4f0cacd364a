"""A thousand clients are killed: while they call, step states, fill caches and make snapshots.

PATH=build/bin:$PATH pytest tests/slow/test_killed_clients.py
"""

from harness import Daemon, free_address, has_gpu
from survival import doubler, kill_clients


def test_a_thousand_killed_clients_leave_nothing_behind():
    address, device = free_address(), "cuda" if has_gpu() else "cpu"
    with Daemon({"net": doubler()}, device=device, flags=["--listen", address]) as daemon:
        outcome = kill_clients(daemon, [daemon.socket, address], 1000)
        assert outcome["after"] == outcome["before"]
        assert outcome["answers checked"] > 0 and daemon.model_report("past")["cache_hits"] > 0
