"""A report as tables. Users' text only ever goes in as `Text`, never as markup."""

from __future__ import annotations

import io
import os
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import IO

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from .describe import LIBRARIES, Data
from .stages import printable, short_lines, short_place

PIPE_WIDTH = 160
NARROW = 100
MOST_OPS = 8
_BACKWARDS = {None: "Backward", 1: "Backward, first part", 2: "Backward, in finish()"}
_PARTS = (
    ("parameters", "parameter_bytes", "all along"),
    ("optimizer state", "optimizer_bytes", "all along"),
    ("inputs and buffers", "input_bytes", "all along"),
    ("activations", "activation_bytes", "after the forward; the backward lets them go"),
    ("gradients", "gradient_bytes", "after the backward"),
)


def console(file: IO[str] | None = None, width: int | None = None) -> Console:
    file = file or sys.stdout
    if width is None and not file.isatty() and not os.environ.get("COLUMNS", "").isdigit():
        width = PIPE_WIDTH
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)


def show(parts: Iterable[RenderableType]) -> None:
    out = console()
    if not out.is_terminal:
        return print(as_text(parts, out.width))
    for part in parts:
        out.print(part)


def as_text(parts: Iterable[RenderableType], width: int | None = None) -> str:
    text = io.StringIO()
    out = Console(
        file=text,
        width=width or shutil.get_terminal_size((PIPE_WIDTH, 0)).columns,
        color_system=None,
        force_jupyter=False,
        markup=False,
        emoji=False,
    )
    for part in parts:
        out.print(part)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _scaled(value: float, units: Sequence[str], step: int = 1000) -> str:
    for unit in units:
        if value < 999.5 or unit == units[-1]:
            break
        value /= step
    return f"{value:.3g} {unit}".strip() if value < 999.5 else f"{value:,.0f} {unit}"


def size(nbytes: float) -> str:
    return _scaled(nbytes, ("B", "kB", "MB", "GB", "TB", "PB"))


def count(number: float) -> str:
    return _scaled(number, ("", "k", "M", "G", "T", "P"))


def duration(seconds: float) -> str:
    return _scaled(round(seconds * 1e9, 1), ("ns", "us", "ms", "s"))


def plural(number: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("ch") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def table(*columns: str) -> Table:
    """A table with these columns.

    A column whose name starts with ">" holds figures, and is never wrapped.
    """
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    made.show_header = any(name.strip(">") for name in columns)
    for name in columns:
        is_figure = name.startswith(">")
        made.add_column(
            name.lstrip(">"),
            justify="right" if is_figure else "left",
            no_wrap=is_figure,
            overflow="fold",
        )
    return made


def title(text: str, rest: str = "") -> Text:
    return Text.assemble("\n", (text, "bold"), rest)


def alike(entries: Iterable[Data], key: Callable[[Data], Hashable]) -> list[list[Data]]:
    """The entries in groups of equal ones. Equal layers give such entries, which are shown once."""
    groups: dict[Hashable, list[Data]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    return list(groups.values())


def distinct_graphs(content: Data) -> list[tuple[int, Data, int]]:
    """Each distinct graph, with its place and how often it is run."""
    graphs = content["graphs"]
    repeats = Counter(graph.get("same_as") for graph in graphs)
    return [(n, x, 1 + repeats[n]) for n, x in enumerate(graphs) if x.get("same_as") is None]


def _times(group: Sequence[object]) -> str:
    return f" x{len(group)}" if len(group) > 1 else ""


def ops(kernel: Data) -> str:
    """A kernel's operators, as one short text. Derivatives get a prime, as in softmax'."""
    names = [name.replace(" backward", "'") for name in kernel["ops"]]
    more = [f"+{len(names) - MOST_OPS}"] if len(names) > MOST_OPS else []
    return printable(" ".join(names[:MOST_OPS] + more))


class Rows:
    """A table without its empty columns. In a narrow terminal, a row's figures go on a second line."""

    def __init__(self, *columns: str) -> None:
        self._columns, self._rows = columns, list[Sequence[Text]]()

    def add_row(self, *cells: Text | str) -> None:
        self._rows.append([Text(cell) if isinstance(cell, str) else cell for cell in cells])

    def __rich_console__(
        self, console: Console, options: ConsoleOptions
    ) -> Iterator[RenderableType]:
        used = [n for n in range(len(self._columns)) if any(row[n] for row in self._rows)]
        names = [self._columns[n] for n in used]
        rows = [[r[n] for n in used] for r in self._rows]
        if options.max_width >= NARROW:
            wide = table(*names)
            wide.columns[0].no_wrap = names[0] == "id"
            for row in rows:
                wide.add_row(*row)
            yield wide
            return
        for cells in ([pair for pair in zip(names, row) if pair[1]] for row in rows):
            yield Text(" ").join(cell for name, cell in cells if name[0] != ">")
            figures = [Text(f"{name[1:]} ") + cell for name, cell in cells if name[0] == ">"]
            yield Padding(Text(", ").join(figures), (0, 0, 0, 4), expand=False)


def _kernels(kernels: list[Data]) -> Rows:
    figures = "read", "written", "FLOPs", "regs", "spills", "shared", "estimate"
    rows = Rows("id", "kernel", "ops", "lines", *(f">{name}" for name in figures))
    for group in alike(
        kernels,
        lambda k: (k["name"], k["source"], k["bytes_read"], k["flops"], repr(k["lines"]), ops(k)),
    ):
        first = group[0]
        spills = first["spill_bytes"]
        rows.add_row(
            *identity(group),
            size(first["bytes_read"]),
            size(first["bytes_written"]),
            count(first["flops"]),
            str(first["registers"] or ""),
            "" if spills is None else Text(size(spills), "red" if spills else ""),
            "" if spills is None else size(first["shared_bytes"]),
            duration(first["estimated_seconds"]),
        )
    return rows


def identity(group: list[Data]) -> list[Text]:
    """The id, name, ops and lines of some equal kernels."""
    first, library = group[0], group[0]["library"]
    return [
        Text(first["id"] + _times(group), "dim"),
        Text.assemble(
            (f"{LIBRARIES[library]} " if library else "", "magenta"), (first["name"], "cyan")
        ),
        Text(ops(first)),
        Text(short_lines(first["lines"]), "green"),
    ]


def summary(content: Data) -> Iterator[RenderableType]:
    machine, graphs = content["machine"], content["graphs"]
    yield Text.assemble(
        (printable(content["function"]), "bold"),
        f" for {content['target']} ({machine['name']}): {plural(len(graphs), 'graph')}, ",
        f"{plural(len(content['breaks']), 'break')}, {plural(len(content['guards']), 'guard')}",
    )
    for number, graph, times in distinct_graphs(content):
        if len(graphs) > 1:
            yield title(f"Graph {number + 1}{_times(range(times))}")
        yield from _graph(graph)
    yield from obstacles(content)
    if graphs and "memory" in content:
        yield from _memory(content["memory"])
    if graphs:
        yield Text(
            f"\nTimes are the cost model's estimates, from {machine['source']}. Nothing was run.",
            "dim",
        )


def _graph(graph: Data) -> Iterator[RenderableType]:
    """One graph's part of the summary: its kernels, what is saved or recomputed, and its rewrites."""
    if graph["symbols"]:
        values = ", ".join(f"{name} = {value}" for name, value in graph["symbols"].items())
        yield Text(f"Sizes are symbolic. The figures are for {values}.")
    stages = {"Forward": graph["forward"]}
    for part, name in _BACKWARDS.items():
        stages[name] = [kernel for kernel in graph["backward"] if kernel.get("part") == part]
    for name, kernels in stages.items():
        if kernels:
            moved = sum(kernel["bytes_read"] + kernel["bytes_written"] for kernel in kernels)
            seconds = sum(kernel["estimated_seconds"] for kernel in kernels)
            yield title(
                name,
                f": {plural(len(kernels), 'launch')}, {size(moved)} moved, "
                f"{duration(seconds)} estimated",
            )
            yield _kernels(kernels)
    inputs = sum(entry["is_input"] for entry in graph["saved"])
    also = f", and {plural(inputs, 'input')}" if inputs else ""
    yield title(
        "Saved for backward",
        f": {size(graph['saved_bytes'])}{also}. "
        f"Peak memory, inputs aside: {size(graph['peak_bytes'])}",
    )
    made = [entry for entry in graph["saved"] if not entry["is_input"]]
    saved = Rows("result of", "line", "type", ">size", "why")
    groups = alike(made, lambda e: (e["op"], e["file"], e["line"], e["type"], e["reason"]))
    for group in sorted(groups, key=lambda group: -len(group) * group[0]["bytes"]):
        first = group[0]
        where, total = Text(short_place(first), "green"), size(len(group) * first["bytes"])
        op = Text(printable(first["op"]) + _times(group))
        saved.add_row(op, where, Text(first["type"]), total, first["reason"])
    if made:
        yield saved
    if graph.get("split"):
        yield from _kept_for_finish(graph["split"])
    if graph["recomputed"]:
        lines = alike(graph["recomputed"], lambda entry: (entry["file"], entry["line"]))
        said = (
            f"{short_place(line[0])} {' '.join(dict.fromkeys(e['op'] for e in line))}".strip()
            for line in lines
        )
        yield title("Recomputed in backward", f": {printable('; '.join(said))}")
    if graph["rewrites"]:
        yield title("Rewrites")
    for group in alike(graph["rewrites"], repr):
        first = group[0]
        outcome = Text("fired") if first["fired"] else Text(f"missed: {first['reason']}", "yellow")
        what = f"  {first['name']}{_times(group)} ({first['half']}) "
        yield Text.assemble(what, (short_place(first), "green"), " ", outcome)
    if graph["not_in_library"]:
        yield title("Generated, and not in a library")
    for group in alike(graph["not_in_library"], repr):
        first = group[0]
        what = f"  {LIBRARIES[first['library']]}{_times(group)} ({first['half']}) "
        yield Text.assemble(what, (short_place(first), "green"), " ", first["reason"])


def _kept_for_finish(split: Data) -> Iterator[RenderableType]:
    made = [entry for entry in split["kept"] if not entry["is_input"]]
    inputs = len(split["kept"]) - len(made)
    also = f", and {plural(inputs, 'input')}" if inputs else ""
    yield title("Kept for finish()", f": {size(split['kept_bytes'])}{also}")
    rows = Rows("result of", "line", "type", ">size")
    groups = alike(made, lambda e: (e["op"], e["file"], e["line"], e["type"]))
    for group in sorted(groups, key=lambda group: -len(group) * group[0]["bytes"]):
        first = group[0]
        op = Text(printable(first["op"]).replace(" backward", "'") + _times(group))
        where = Text(short_place(first), "green")
        rows.add_row(op, where, Text(first["type"]), size(len(group) * first["bytes"]))
    if made:
        yield rows


def _memory(memory: Data) -> Iterator[RenderableType]:
    yield title("Memory", f": {memory_sentence(memory)}")
    if memory["parameter_bytes"]:
        parts = table("", ">", "")
        for name, key, when in _PARTS:
            parts.add_row(name, size(memory[key]), when)
        yield parts


def memory_sentence(memory: Data) -> str:
    peak, capacity = f"{size(memory['peak_bytes'])} at a step's peak", memory["device_bytes"]
    return f"{peak}." if capacity is None else f"{peak}, of {size(capacity)}. {_verdict(memory)}"


def _verdict(memory: Data) -> str:
    if memory["fits"] is None:
        return "That is only as far as the report goes."
    if memory["fits"]:
        return "It fits."
    if memory["fitting_budget"] is None:
        return "It does not fit, and no memory_budget was found with which it would."
    return (
        f"It does not fit, but it does with memory_budget={memory['fitting_budget']}, "
        f"in {size(memory['peak_bytes_at_budget'])}."
    )


def obstacles(content: Data) -> Iterator[RenderableType]:
    for found in content["breaks"]:
        yield Text.assemble(
            (f"\nBreak at {short_place(found)}" if found["file"] else "\nBreak", "bold yellow"),
            f": {printable(found['reason']).rstrip('.')}.",
        )
        if found.get("ends_report", True):
            yield Text("What follows it needs real values: `tcompile trace` shows the rest.")
    if content["replayed"]:
        yield Text.assemble(
            ("\nThe Python runs on every call", "bold yellow"),
            f": {printable(content['replayed'])}",
        )
