"""What states, leagues, the result cache and reproducible models gain or cost.

The rates are those of 128 blocking callers from C, and every answer is checked. A network is
exported with PyTorch, unless --work holds it as NAME.onnx. build/bin must be on PATH.
"""

import argparse
import functools
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
from onnx import numpy_helper

from common import Record, attempt, find_model, make_parser, write_json
from harness import Arrays, Daemon, assert_outputs_close, find_program, make_model, node, tensor
from harness.graphs import normal

CALLERS = 128
ROUNDS = 3
CARRIED = {"lstm-policy": 2, "dynamics": 1}  # How many of its last outputs feed its last inputs.
LEAGUES = ("lstm-policy", "connect4")
OPPONENTS, MANY_OPPONENTS, OPPONENTS_THAT_FIT = 64, 500, 100


def dynamics() -> onnx.ModelProto:
    """Three convolutions from an action's plane and a latent of 128 KB to the next, and a value."""
    weights = {f"w{i}": normal(i, 128, 128 if i else 1, 3, 3, scale=0.04) for i in range(4)}
    weights["head"] = normal(4, 128, 16)
    nodes = [node("Conv", "x w0", "action", pads=[1] * 4), node("Add", "action h", "a0")]
    for i, result in enumerate(["a1", "a2", "h_next"], 1):
        nodes += [node("Conv", f"a{i - 1} w{i}", f"p{i}", pads=[1] * 4)]
        nodes += [node("Tanh", f"p{i}", result)]
    nodes += [node("ReduceMax", "h_next", "most", axes=[2, 3], keepdims=0)]
    nodes += [node("MatMul", "most head", "y")]
    latent: list[int | str] = ["n", 128, 16, 16]
    inputs = [tensor("x", ["n", 1, 16, 16]), tensor("h", latent)]
    return make_model(nodes, inputs, [tensor("y", ["n", 16]), tensor("h_next", latent)], weights)


def timed_ms(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - start)


class Bench:
    def __init__(self, daemon: Daemon, options: argparse.Namespace, results: Record) -> None:
        self.daemon, self.client, self.options = daemon, daemon.client, options
        self.results = results

    def note(self, title: str, result: str) -> None:
        self.results[title] = result
        print(f"{title}: {result}", flush=True)

    def load(self, name: str, **settings: int) -> None:
        """A name is a network's, and perhaps a dot and more."""
        network = name.partition(".")[0]
        source = dynamics() if network == "dynamics" else find_model(network, self.options.work)
        self.client.load(name, source, persist=False, max_batch=CALLERS, **settings)

    def load_all(self) -> None:
        def load_with_twins(network: str) -> None:
            self.load(network)
            self.daemon.await_tuning()
            if network == "go":
                self.load("go.cached", result_cache=2**26)

        parts = self.options.parts
        networks = {*LEAGUES, *["dynamics"] * ("state" in parts), *["go"] * ("cache" in parts)}
        with ThreadPoolExecutor(8) as pool:
            loads = [pool.submit(load_with_twins, network) for network in networks]
            for network in LEAGUES if "reproducible" in parts else ():
                loads.append(pool.submit(self.load, f"{network}.exact", reproducible=True))
        for load in loads:
            load.result()
        self.daemon.await_tuning()

    def rate(self, mode: str, names: Sequence[str]) -> float:
        carried = CARRIED.get(names[0].partition(".")[0], 0)
        words = [find_program("gpud-search-callers"), self.daemon.socket, mode, carried]
        words += [self.options.seconds, *names]
        return float(subprocess.check_output([str(word) for word in words]))

    def compare(self, title: str, network: str, mode: str, names: Sequence[str]) -> None:
        """The host's speed drifts, so the two take turns, and the median pair counts."""
        pairs = [(self.rate("host", [network]), self.rate(mode, names)) for _ in range(ROUNDS)]
        before, after = sorted(pairs, key=lambda pair: pair[1] / pair[0])[ROUNDS // 2]
        ratio = after / before
        self.note(f"{network}, {title}", f"{before:,.0f} -> {after:,.0f} calls/s, {ratio:.2f}")

    def state(self) -> None:
        for network in CARRIED:
            self.compare("state on the daemon", network, "state", [network])

    def cache(self) -> None:
        self.compare("cache, half repeated", "go", "repeats", ["go.cached"])
        self.compare("cache, none repeated", "go", "host", ["go.cached"])

    def reproducible(self) -> None:
        for network in LEAGUES:
            self.compare("reproducible", network, "exact", [f"{network}.exact"])

    def make_league(self, network: str, count: int, kinds: int) -> list[str]:
        """Opponent i has the weights of kind i % kinds: the network's own, moved along."""
        graph = onnx.load(find_model(network, self.options.work)).graph
        floats = [t for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT]
        weights = {t.name: numpy_helper.to_array(t) for t in floats}
        learner, names = f"{network}.learner", [f"{network}.{i}" for i in range(count)]
        self.load(learner)
        times = []
        for kind in range(kinds):
            moved = {name: np.roll(weight, kind + 1) for name, weight in weights.items()}
            self.client.load(learner, moved, persist=False)
            for name in names[kind::kinds]:
                snapshot = functools.partial(self.client.snapshot, name, learner, persist=False)
                times.append(timed_ms(snapshot))
        median, most = statistics.median(times), max(times)
        self.note(f"{network}, a snapshot among {count}", f"{median:.2f} ms, at most {most:.2f}")
        return names

    def row_for(self, name: str) -> Arrays:
        ports = self.client.model(name).inputs
        return {port.name: normal(0, *map(abs, port.shape or ())) for port in ports}

    def start_league(self, network: str) -> list[str]:
        names, row = self.make_league(network, OPPONENTS, OPPONENTS), self.row_for(network)
        times = [timed_ms(functools.partial(self.client.model(n).infer, row)) for n in names]
        self.note(f"{network}, its first call", f"{statistics.median(times):.1f} ms")
        return names

    def await_mixing(self, names: Sequence[str]) -> str:
        start = time.monotonic()
        while not self.daemon.model_report(names[0])["mixed_batches"]:
            if time.monotonic() > start + self.options.patience:
                return f"NOT within {self.options.patience:g} s"
            self.rate("host", names)
        return f"{time.monotonic() - start:.1f} s"

    def league(self) -> None:
        with ThreadPoolExecutor() as pool:
            leagues = list(pool.map(self.start_league, LEAGUES))
        for network, names in zip(LEAGUES, leagues, strict=True):
            self.note(f"{network}, until batches mix", self.await_mixing(names[:16]))
            for count in self.options.opponents:
                self.compare(f"{count} opponents", network, "host", names[:count])

    def eviction(self) -> None:
        """The limit is what a hundred opponents use. Their kernels are tuned by then."""
        network, kinds = LEAGUES[0], 10
        with start_daemon(self.options) as probe:
            Bench(probe, self.options, self.results).load(network)
            probe.await_tuning()
            limit = probe.client.report("status")["pool"]["used_bytes"]
            limit += (OPPONENTS_THAT_FIT - 1) * probe.model_report(network)["weight_bytes"]
        with start_daemon(self.options, "--memory-limit", limit) as daemon:
            bench = Bench(daemon, self.options, self.results)
            names = bench.make_league(network, MANY_OPPONENTS, kinds)
            models, row = [daemon.client.model(name) for name in names], bench.row_for(names[0])
            expected = [model.infer(row) for model in models[:kinds]]

            def play(number: int) -> None:
                assert_outputs_close(models[number].infer(row), expected[number % kinds], 1e-2)

            draws = np.random.default_rng(0).permutation(MANY_OPPONENTS).tolist()
            with ThreadPoolExecutor(CALLERS) as pool:
                seconds = timed_ms(lambda: list(pool.map(play, draws))) / 1e3
            fit = sum(model["plans"] for model in daemon.client.report("models")["models"])
            rate = MANY_OPPONENTS / seconds
            self.note(f"{network}, {MANY_OPPONENTS} where {fit} fit", f"{rate:,.0f} calls/s")


def start_daemon(options: argparse.Namespace, *flags: object) -> Daemon:
    precision = "fp32" if options.device == "cpu" else "fp16"
    cache = ("--cache", options.work / "kernels")
    return Daemon(device=options.device, precision=precision, flags=[*cache, *flags])


def main() -> int:
    parts = ["state", "league", "cache", "reproducible", "eviction"]
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=parts, default=parts)
    add("--seconds", type=float, default=0.3, help="of each measurement (default: 0.3)")
    add("--opponents", nargs="+", type=int, default=[4, 16, OPPONENTS], help="up to 64")
    add("--patience", type=float, default=30, help="seconds to wait for mixing (default: 30)")
    options = parser.parse_args()
    with start_daemon(options) as daemon:
        bench = Bench(daemon, options, {})
        print(f"loaded in {timed_ms(bench.load_all) / 1e3:.1f} s", flush=True)
        records = [attempt(part, getattr(bench, part)) for part in options.parts]
    write_json(options.json, {"device": options.device, "results": bench.results})
    return any(records)


if __name__ == "__main__":
    raise SystemExit(main())
