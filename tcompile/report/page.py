"""A report as one HTML page. All that comes from the user travels as JSON, and is set as text."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import linecache
from pathlib import Path

from .describe import Data
from .summary import distinct_graphs, memory_sentence

_WEB = Path(__file__).parent / "web"
CONTEXT_LINES = 12  # of a long file, only this many lines around each used one are shown
WHOLE_FILE = 400


def page(content: Data) -> str:
    """A report's content as one HTML page, with its data, style and scripts inside."""
    sources: dict[str, int] = {}  # equal layers have equal kernels

    def slim(kernel: Data) -> Data:
        return kernel | {"source": sources.setdefault(kernel["source"], len(sources))}

    graphs = [
        graph
        | {half: list(map(slim, graph[half])) for half in ("forward", "backward")}
        | {"number": number, "times": times}
        for number, graph, times in distinct_graphs(content)
    ]
    data = content | {"graphs": graphs, "sources": list(sources), "files": _files(content)}
    if "memory" in content and graphs:
        data["memory_sentence"] = memory_sentence(content["memory"])
    script = (_WEB / "charts.js").read_text("utf-8") + (_WEB / "report.js").read_text("utf-8")
    return (
        (_WEB / "report.html")
        .read_text("utf-8")
        .format(
            title=html.escape(f"{content['function']} on {content['target']}"),
            style=(_WEB / "report.css").read_text("utf-8"),
            data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
            script=script,
            digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )


def _files(content: Data) -> list[Data]:
    used: dict[str, set[int]] = {}
    for entry in [*(node for g in content["graphs"] for node in g["nodes"]), *content["breaks"]]:
        if entry["file"]:
            used.setdefault(entry["file"], set()).add(entry["line"])
    files = []
    for name, numbers in used.items():
        lines = linecache.getlines(name)
        reach = WHOLE_FILE if len(lines) <= WHOLE_FILE else CONTEXT_LINES
        near = {n for number in numbers for n in range(number - reach, number + reach + 1)}
        shown = {n: text.rstrip() for n, text in enumerate(lines, 1) if n in near}
        missing = dict.fromkeys(numbers - set(shown), "# this line's source is not at hand")
        files.append({"name": name, "lines": sorted((shown | missing).items())})
    return files


def framed(document: str) -> str:
    """The page in a frame, for a notebook, whose own page must share no style or script with ours."""
    return (
        '<iframe sandbox="allow-scripts" style="width:100%;height:820px;border:1px solid #8884" '
        f'srcdoc="{html.escape(document)}"></iframe>'
    )
