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

PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}
# What an example may take the reader to have already.
READERS_OWN = """
import tcompile
model = tcompile.nn.Linear(4, 4)
optimizer = tcompile.optim.SGD(model.parameters(), lr=0.1)
loss_fn = tcompile.nn.functional.mse_loss
def train_step(x, y):
    loss_fn(model(x), y).backward()
"""
KERNEL_IMPORTS = "import triton\nimport triton.language as tl\n"


def blocks(page, language):
    found = re.findall(rf"^( *)```{language}\n(.*?)^\1```", page.read_text(), re.S | re.M)
    return [textwrap.dedent(block) for _, block in found]


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if blocks(page, "python")])
def test_the_examples_run(name, tmp_path):
    source = "\n".join(blocks(PAGES[name], "python"))
    prelude = READERS_OWN * (name != "README.md") + KERNEL_IMPORTS * ("@triton.jit" in source)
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
        target = page.parent / (file or name)
        assert target.exists(), f"{name} links to {file}"
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], heading


@pytest.mark.parametrize("name", ["architecture.md", "CONTRIBUTING.md", "limits.md", "tour.md"])
def test_the_files_that_the_guides_name_exist(name):
    page = PAGES[name]
    for path in re.findall(r"`([\w/]+/\w+\.(?:py|c|h|md|sh))`", page.read_text()):
        assert (ROOT / path).exists() or (ROOT / "tcompile" / path).exists(), f"{name} names {path}"
