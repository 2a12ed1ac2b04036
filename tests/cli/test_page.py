"""The HTML report, in a real browser."""

import shutil

import pytest
from command import GPT, tcompile

import tcompile as tc

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
MARKUP = """</script><img src=x onerror="document.title='run'"><!--"""
MODEL = f"""\
def f(x, w):  # {MARKUP}
    h = x @ w
    p = h.softmax(-1)
    return (p.exp() @ w.T).sin()
"""


@pytest.fixture(scope="module")
def browser():
    if BROWSER is None:
        pytest.skip("no Chromium is on PATH (`apt install chromium`)")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=BROWSER, args=quiet)


@pytest.fixture
def page(browser):
    """It fails the test on a script's error, or on a request for anything but one file."""
    opened, errors, requests = browser.new_page(offline=True), [], []
    opened.set_viewport_size({"width": 1440, "height": 900})
    opened.on("pageerror", lambda error: errors.append(error))
    opened.on("console", lambda message: errors.append(message.text))
    opened.on("request", lambda request: requests.append(request.url))
    yield opened
    opened.close()
    assert not errors and len(requests) <= 1


def lit_lines(page):
    return [int(line.get_attribute("data-line")) for line in page.locator(".line.lit").all()]


def test_clicks_link_source_graph_and_kernels_and_text_stays_text(page, tmp_path):
    source, file = tmp_path / "<b>model.py", tmp_path / "report.html"
    source.write_text(MODEL)
    inputs = "-i", "f32[64,32]:grad", "f32[32,48]:grad"
    tcompile("inspect", f"{source}:f", *inputs, "--target", "cpu", "--html", file)
    page.goto(file.as_uri())
    assert page.title() == "f on cpu" and page.locator("img, #source b").count() == 0
    assert MARKUP in page.inner_text("#source") and "<b>model.py" in page.inner_text("#source")
    launches = page.locator("#kernels tbody tr").count()
    assert page.locator("#memory .mark").count() == launches
    assert 0 < page.locator("#roofline .mark").count() <= launches

    page.click('.line[data-line="3"]')
    assert all("softmax" in text for text in page.locator(".op.lit text").all_text_contents())
    for half in ("forward", "backward"):
        assert "softmax" in page.inner_text(f"#kernels tr.lit.{half}")
    page.click("#kernels tr.lit.backward:has-text('softmax')")
    assert 3 in lit_lines(page) and "FLOPs" in page.inner_text("#detail")
    assert (
        page.locator("#memory .lit").count() == 1 and page.locator(".op.forward.lit").count() == 0
    )
    page.click(".op.forward:has-text('sin')")
    assert lit_lines(page) == [4] and "= sin(" in page.inner_text("#detail")
    page.click(".pill")
    assert "Saved for backward" in page.inner_text("#detail") and len(lit_lines(page)) == 1
    page.keyboard.press("Escape")
    assert page.locator(".lit").count() == 0
    page.fill("#filter", "softmax")
    assert 0 < page.locator("#kernels tbody tr").count() < launches


def test_twelve_layers_stay_usable(page, tmp_path):
    file, ids = tmp_path / "gpt.html", "i64[8,256]"
    tcompile("inspect", f"{GPT}:GPT", "-i", ids, ids, "--target", "cpu", "--html", file)
    assert file.stat().st_size < 3e6
    page.goto(file.as_uri())
    assert page.evaluate("document.documentElement.scrollHeight") <= 900
    assert page.locator("#graph .layer").count() == 1 and page.locator(".op.forward").count() < 120
    assert page.locator("#kernels tbody tr").count() < page.locator("#memory .mark").count() / 4
    page.click("#kernels tbody tr.forward >> nth=-8")
    pane, box = (page.locator(name).first.bounding_box() for name in ("#graph", ".op.lit"))
    assert pane["y"] < box["y"] < pane["y"] + pane["height"]  # it was scrolled into view


def test_a_notebook_gets_the_same_page(page):
    report = tc.explain(lambda x: x.tanh().sum(), tc.ones(8, requires_grad=True), target="cpu")
    page.set_content(report._repr_html_())
    frame = page.frame_locator("iframe")
    frame.locator("#kernels tbody tr").first.click()
    assert "tanh" in frame.locator(".line.lit").inner_text()


def test_a_report_of_no_graph(page):
    page.set_content(tc.explain(lambda x: x.item(), tc.ones(()), target="cpu").to_html())
    assert "Break test_page.py" in page.inner_text("#notices")
