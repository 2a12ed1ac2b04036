import re

from support import ROOT, run_python


def test_the_example_learns():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    shown = run_python(example).stdout
    assert float(shown.split()[0]) < 0.5 and "'fallbacks': 0" in shown and "sm_90" in shown


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
