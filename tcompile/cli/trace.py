"""`tcompile trace`: runs a script, and reports all that it compiled."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from ..aot.backwards import Variant
from ..aot.region import Region
from ..codegen.backends import built_parts
from ..report.describe import Data, describe, heading
from ..report.joint import JointView, place
from ..report.pytorch import dynamo_breaks
from ..report.stages import printable, short_place
from ..report.summary import Rows, duration, plural, title
from ..runtime import events
from ..runtime.counters import stats
from .run import run_script


class Trace:
    """Listens to the compiler's events while a script runs, and gathers them for the report.

    Its memory grows with what is compiled, and not with the number of calls.
    """

    def __init__(self, script: str) -> None:
        self._script, self._lock = script, threading.Lock()
        self._compiles: list[events.CompilerEvent] = []
        self._breaks: dict[tuple[Any, ...], Data] = {}
        self._functions: dict[str, Data] = {}
        self._thread = threading.local()  # has what happened since the present call began

    def __call__(self, event: events.CompilerEvent) -> None:
        facts, since = event.facts, vars(self._thread)
        with self._lock:
            if event.kind in ("compile", "backward") and "region" in facts:
                if event.kind == "compile" and facts["cause"] is None:
                    facts["cause"] = _dynamo_cause(facts["function"])
                self._compiles.append(event)
            elif event.kind == "break":
                key = facts["function"], facts["reason"], facts["file"], facts["line"]
                self._breaks.setdefault(key, facts | {"count": 0})["count"] += 1
            elif event.kind == "eager":
                self._function(facts["function"])["eager"] = facts["reason"]
            elif event.kind == "run":
                since["runs"] = [*since.get("runs", ())[-255:], event]
            elif event.kind == "python":
                inside = sum(r.seconds for r in since.pop("runs", ()) if r.start >= event.start)
                function = self._function(facts["function"])
                function["python_runs"] += 1
                function["python_seconds"] += event.seconds - inside
                # Why the Python cannot be skipped may be found out only after it has run.
                function["captures"] = [*filter(_has_obstacle, function["captures"])][:1]
                function["captures"].append(facts["capture"])

    def _function(self, name: str) -> Data:
        blank: Data = {"python_runs": 0, "python_seconds": 0.0, "eager": None, "captures": []}
        return self._functions.setdefault(name, {"name": name, **blank})

    def run(self, arguments: Sequence[str]) -> int:
        """Run the script while listening, and give its exit status."""
        with events.listening(self):
            return run_script(self._script, arguments)

    def content(self, target: str | None, with_kernels: bool) -> Data:
        """The report on all that was compiled.

        Without a target, the kernels are shown as they were run.
        """
        forwards = [event for event in self._compiles if event.kind == "compile"]
        on_gpu = any(_backend(event) == "triton" for event in forwards)
        asked = target
        target = target or ("sm_90" if on_gpu else "cpu")
        names, compiles = dict[Region, str](), []
        for event in self._compiles:
            facts, region = event.facts, event.facts["region"]
            names[region] = facts.get("function") or names.get(facts["forward"], "a function")
            again = event.kind == "compile" and facts["cause"] is not None
            compiles.append(
                {
                    "function": names[region],
                    "kind": "recompile" if again else event.kind,
                    "cause": facts.get("cause"),
                    "seconds": event.seconds,
                    "launches": _count_launches(region, facts.get("variant")) or None,
                    **place(next(filter(None, (n.origin for n in region.graph.nodes())), None)),
                }
            )
        functions = [self._described(function) for function in self._functions.values()]
        return heading(os.path.basename(self._script), target) | {
            "compiles": compiles,
            "breaks": [*self._breaks.values(), *{repr(b): b for b in dynamo_breaks()}.values()],
            "functions": functions,
            "stats": stats(),
            "replayed": next(filter(None, (f["replayed"] for f in functions)), None),
            "guards": [g for e in forwards for g in e.facts["region"].context.sizes.guards],
            "graphs": [self._graph(event, asked) for event in forwards if with_kernels],
        }

    def _described(self, function: Data) -> Data:
        obstacle = next((str(c.obstacle) for c in function["captures"] if c.obstacle), None)
        return {k: v for k, v in function.items() if k != "captures"} | {"replayed": obstacle}

    def _graph(self, event: events.CompilerEvent, target: str | None) -> Data:
        region = event.facts["region"]
        variants = (e.facts["variant"] for e in self._compiles if e.facts.get("forward") is region)
        variant = next(variants, None)
        weights = () if variant is None else variant.request.later
        return {
            "function": event.facts["function"],
            "cause": event.facts["cause"],
            **describe(JointView(region, variant, target, weights=weights)),
        }


def _has_obstacle(capture: Any) -> bool:
    return capture.obstacle is not None


def _backend(event: events.CompilerEvent) -> str | None:
    """Which back end's kernels run a compiled region. None if NumPy runs it."""
    _, executor = built_parts(event.facts["region"].executable) or (None, None)
    return None if executor is None else executor.backend


def _count_launches(region: Region, variant: Variant | None) -> int:
    if variant is not None and variant.parts is not None:  # a split backward has two plans
        executables = [each for each in variant.plans if each is not None]
    else:
        executables = [region.executable]
    return sum(len(plan.launches) for plan, _ in filter(None, map(built_parts, executables)))


def _dynamo_cause(function: str) -> str | None:
    """Why Dynamo has compiled this function again, if it has.

    When a guard of Dynamo's fails, the back end is given what looks like a new function.
    """
    failures = getattr(sys.modules.get("torch._dynamo.utils"), "guard_failures", {})
    for code, failed in list(failures.items()):
        if code.co_qualname == function and failed:
            reason = str(getattr(failed[-1], "reason", failed[-1])).partition("\n")[0]
            return "Dynamo: " + re.sub(r"^[\d/]+: ", "", reason)
    return None


def report(content: Data) -> Iterator[RenderableType]:
    """A trace as tables: what was compiled, the graph breaks, and the calls that ran Python."""
    compiles, breaks = content["compiles"], content["breaks"]
    again = sum(entry["kind"] == "recompile" for entry in compiles)
    seconds = duration(sum(entry["seconds"] for entry in compiles))
    yield title(
        printable(content["function"]),
        f": {plural(len(compiles), 'graph')} compiled in {seconds}, {plural(again, 'recompile')}, "
        f"{plural(len(breaks), 'break')}, {plural(content['stats']['fallbacks'], 'fallback')}",
    )
    rows = Rows("function", "event", "starts at", ">launches", ">time", "cause")
    usual = {"compile": "first call", "backward": "first need of these gradients"}
    for entry in compiles:
        rows.add_row(
            Text(printable(entry["function"]), "cyan"),
            Text(entry["kind"], "yellow" if entry["kind"] == "recompile" else ""),
            Text(short_place(entry), "green"),
            str(entry["launches"] or ""),
            duration(entry["seconds"]),
            Text(printable(entry["cause"] or usual[entry["kind"]])),
        )
    if compiles:
        yield from (title("Compiles"), rows)
    rows = Rows("function", "line", ">times", "reason")
    for entry in breaks:
        rows.add_row(
            Text(printable(entry["function"]), "cyan"),
            Text(short_place(entry), "green"),
            str(entry["count"] or ""),
            Text(printable(entry["reason"])),
        )
    if breaks:
        yield from (title("Breaks"), rows)
    rows = Rows("function", ">runs", ">time", "why it can never be skipped")
    for entry in content["functions"]:
        eager = entry["eager"] and f"operators run one by one, since {entry['eager']}"
        rows.add_row(
            Text(printable(entry["name"]), "cyan"),
            str(entry["python_runs"]),
            duration(entry["python_seconds"]),
            Text(printable("; ".join(filter(None, [entry["replayed"], eager])))),
        )
    if content["functions"]:
        yield from (title("Python", ": calls that could not skip it, kernels' time aside"), rows)
