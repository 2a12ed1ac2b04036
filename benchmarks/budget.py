"""Time against memory, as `memory_budget` falls: `python -m benchmarks.budget [--svg FILE]`."""

import argparse
from functools import partial
from pathlib import Path

import tcompile

from . import workloads
from .timing import race

BUDGETS = (1.0, 0.8, 0.6, 0.4, 0.3, 0.2, 0.1, 0.0)
LEFT, TOP, WIDTH, HEIGHT = 60, 60, 520, 220  # pixels
CURVES = {"saved": ("saved for backward", "#e1812c"), "peak": ("peak of the step", "#3274a1")}


def measure(name):
    """For each budget: the MiB saved and at the peak, and the step's time over the default's."""
    function, args = workloads.WORKLOADS[name].make(tcompile, "cpu")
    with tcompile.no_grad():
        cotangent = workloads.make_cotangent(tcompile, function(*args))
    steps, rows = {}, {}
    for budget in BUDGETS:
        report = tcompile.explain(function, *args, target="cpu", memory_budget=budget)
        (graph,) = report.to_dict()["graphs"]
        rows[budget] = {key: graph[f"{key}_bytes"] / 2**20 for key in CURVES}
        compiled = tcompile.compile(function, memory_budget=budget)
        steps[budget] = partial(workloads.step, tcompile, compiled, args, cotangent)
    seconds = race(steps, rounds=12)
    return {budget: row | {"time": seconds[budget] / seconds[1.0]} for budget, row in rows.items()}


def chart(title, rows):
    most = 10 * (int(max(row["peak"] for row in rows.values())) // 10 + 1)
    times = [row["time"] for row in rows.values()]
    low, high = int(min(times) * 10 - 0.5), int(max(times) * 10) + 1  # in tenths

    def x(mebibytes):
        return round(LEFT + WIDTH * mebibytes / most)

    def y(time):
        return round(TOP + HEIGHT * (high - 10 * time) / (high - low))

    def text(left, top, words, more='text-anchor="middle"'):
        return f'<text x="{left}" y="{top}" {more}>{words}</text>'

    bottom = TOP + HEIGHT
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        text(10, 22, title, 'font-weight="bold"'),
        text(10, TOP - 16, "time", ""),
        text(LEFT + WIDTH // 2, bottom + 38, "MiB"),
        *(text(x(n), bottom + 18, n) for n in range(0, most + 1, 10)),
    ]
    for tenth in range(low, high + 1):
        parts.append(f'<path d="M{LEFT} {y(tenth / 10)}h{WIDTH}" stroke="#ddd"/>')
        parts.append(text(LEFT - 26, y(tenth / 10) + 4, f"{tenth / 10:.1f}x"))
    for number, (key, (label, colour)) in enumerate(CURVES.items()):
        points = [(x(row[key]), y(row["time"])) for row in rows.values()]
        line = " ".join(f"{left},{top}" for left, top in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{left}" cy="{top}" r="3" fill="{colour}"/>' for left, top in points]
        parts.append(text(LEFT + 220 + 160 * number, TOP - 16, label, f'fill="{colour}"'))
    parts += [text(x(r["saved"]), y(r["time"]) + 17, budget) for budget, r in rows.items()]
    size = f'width="{LEFT + WIDTH + 30}" height="{bottom + 50}" font-size="13"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">'
    return "\n".join([head, *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="gpt2", choices=workloads.WORKLOADS)
    parser.add_argument("--svg", type=Path, help="draw the curve into this file")
    options = parser.parse_args()
    rows = measure(options.workload)
    print("budget  saved MiB  peak MiB   time")
    for budget, row in rows.items():
        print(f"{budget:6}  {row['saved']:9.1f}  {row['peak']:8.1f}  {row['time']:4.2f}x")
    if options.svg:
        title = f"{options.workload}: a training step on the CPU at each memory_budget"
        options.svg.write_text(chart(title, rows))


if __name__ == "__main__":
    main()
