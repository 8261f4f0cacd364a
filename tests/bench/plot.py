"""Draws connect4's throughput against its latency as SVG, from report.py's results."""

import math
from collections.abc import Sequence

from common import Record
from tables import callers_table, compiled_rate

WIDTH, HEIGHT = 680, 400
LEFT, RIGHT, TOP, BOTTOM = 70, 650, 40, 350
COLOURS = {"median": "#1f62b4", "p99": "#c8600a", "compiled": "#2a7d2e"}


class Axis:
    """Logarithmic, from one tick below the values to one above."""

    def __init__(self, values: Sequence[float], start: int, end: int) -> None:
        ticks = [step * 10**power for power in range(10) for step in (1, 2, 5)]
        low = max((tick for tick in ticks if tick <= 0.85 * min(values)), default=1)
        high = min(tick for tick in ticks if tick > max(*values, low))
        self.ticks = [tick for tick in ticks if low <= tick <= high]
        self.start, self.scale = start, (end - start) / math.log(high / low)

    def __call__(self, value: float) -> int:
        return round(self.start + self.scale * math.log(value / self.ticks[0]))


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def line(points: Sequence[tuple[int, int]], colour: str) -> str:
    path = " ".join(f"{x},{y}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}"/>'


def dot(x: int, y: int, colour: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>'


def grid(x: Axis, y: Axis) -> list[str]:
    shapes = [
        text((LEFT + RIGHT) / 2, BOTTOM + 38, "Rows a second"),
        text(8, 22, "Latency, us", "start"),
    ]
    for tick in x.ticks:
        shapes += [line([(x(tick), TOP), (x(tick), BOTTOM)], "#ddd")]
        shapes += [text(x(tick), BOTTOM + 18, f"{tick:,}")]
    for tick in y.ticks:
        shapes += [line([(LEFT, y(tick)), (RIGHT, y(tick))], "#ddd")]
        shapes += [text(LEFT - 8, y(tick) + 4, f"{tick:,}", "end")]
    return shapes


def curves(points: list[Record], peer_rate: float | None) -> list[str]:
    rates = [point["calls a second"] for point in points]
    times = [point[key] for point in points for key in ("median us", "p99 us")]
    peer = [(peer_rate, 64e6 / peer_rate)] if peer_rate else []
    x = Axis(rates + [rate for rate, _ in peer], LEFT, RIGHT)
    y = Axis(times + [time for _, time in peer], BOTTOM, TOP)
    shapes = grid(x, y)
    for row, name in enumerate(("p99", "median")):
        places = [(x(point["calls a second"]), y(point[f"{name} us"])) for point in points]
        shapes += [line(places, COLOURS[name]), *(dot(*at, COLOURS[name]) for at in places)]
        shapes += [text(LEFT + 10, TOP + 18 * (row + 1), f"gpud, {name}", "start", COLOURS[name])]
    for point, (across, down) in zip(points, places, strict=True):
        threads = point["Processes x threads"].removeprefix("1 x ")
        shapes += [text(across + 4, down + 14, threads, "start", COLOURS["median"])]
    for rate, time in peer:
        shapes += [dot(x(rate), y(time), COLOURS["compiled"])]
        words = "compiled PyTorch, ready-made batches of 64"
        shapes += [text(LEFT + 10, TOP + 54, words, "start", COLOURS["compiled"])]
    return shapes


def draw(results: Record) -> str:
    points = [
        point
        for point in callers_table(results)
        if point["Processes x threads"].startswith("1 x ") and point["calls a second"]
    ]
    title = "connect4 in fp16, one row a call, by the number of blocking threads"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}"'
            ' font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="white"/>',
            text((LEFT + RIGHT) / 2, 22, title),
            *(curves(points, compiled_rate(results)) if points else []),
            "</svg>\n",
        ]
    )
