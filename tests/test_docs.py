"""Every example in the README and the docs runs, and every link leads somewhere.

A page's `python` blocks run in order, as one script. A block that cannot run here, such as one that
needs a GPU, is fenced as `py`, and only has to parse.
"""

import ast
import os
import re
import subprocess
import sys
import textwrap

import pytest
from support import ROOT

PAGES = {
    str(page.relative_to(ROOT)): page
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
# The page on saving takes the reader to have something to save.
READERS_OWN = """
import tcompile
model = tcompile.nn.Linear(4, 4)
optimizer = tcompile.optim.SGD(model.parameters(), lr=0.1)
"""


def blocks(page, language):
    found = re.findall(rf"^( *)```{language}\n(.*?)^\1```", page.read_text(), re.S | re.M)
    return [textwrap.dedent(block) for _, block in found]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if blocks(page, "python")])
def test_the_examples_run(name, tmp_path):
    source = "\n".join(blocks(PAGES[name], "python"))
    prelude = READERS_OWN if name == "docs/manual/files.md" else ""
    (tmp_path / "examples.py").write_text(prelude + source)
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "examples.py"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    if name == "README.md":
        loss, shown = done.stdout.split(maxsplit=1)
        assert float(loss) < 0.5 and "'fallbacks': 0" in shown and "sm_90" in shown


@pytest.mark.parametrize("name", PAGES)
def test_fragments_parse_and_links_lead_somewhere(name):
    page = PAGES[name]
    for block in blocks(page, "py"):
        ast.parse(block)
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())  # `kernel[grid](x)` is no link
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (file or page.name)
        assert target.exists(), f"{name} links to {file}"
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], heading


@pytest.mark.parametrize("name", [name for name in PAGES if name != "CHANGELOG.md"])
def test_the_files_that_a_page_names_exist(name):
    text = PAGES[name].read_text()
    paths = re.findall(r"`([\w/]+/(?:\w+\.(?:py|c|h|md|sh|json))?)`", text)
    modules = re.findall(r"-m benchmarks\.(\w+)", text)
    for path in {*paths, *(f"benchmarks/{module}.py" for module in modules)} - {"gpu-results/"}:
        assert (ROOT / path).exists() or (ROOT / "tcompile" / path).exists(), f"{name} names {path}"


def test_the_pages_that_the_code_names_exist():
    for folder in ("tcompile", "tests", "benchmarks", "examples"):
        for file in (ROOT / folder).rglob("*.py"):
            for page in re.findall(r"\bdocs/[\w/-]+\.(?:md|svg)", file.read_text()):
                assert (ROOT / page).exists(), f"{file} names {page}"


def test_the_manual_is_under_ten_thousand_words():
    """As `wc -w` counts them, with the examples. The list of operators is not part of it."""
    words = sum(len(page.read_text().split()) for page in ROOT.glob("docs/manual/*.md"))
    assert 0 < words < 10_000


def test_the_readmes_figures_are_the_manuals():
    speed = PAGES["README.md"].read_text().partition("## Speed")[2].partition("## ")[0]
    figures = re.findall(r"\d[\d.,]*(?:x| s| [MG]i?B)\b", speed)
    manual = PAGES["docs/manual/speed.md"].read_text()
    assert figures and not [figure for figure in figures if figure not in manual]
