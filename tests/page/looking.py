"""Ways to look at the page in a browser."""

from urllib.parse import urlencode

import gradlens_otel as gl
from tests.support.tools import ROOT


def address(served, runs, tmp_path, form, run):
    [folder] = [one for one in runs.iterdir() if gl.open_run(one).name == run]
    if form == "served":
        return f"{served}?{urlencode({'run': folder.name})}"
    gl.open_run(folder).report(tmp_path / "report.html")
    return (tmp_path / "report.html").as_uri()


def drawn(page, selector, trace=0):
    """The points of a chart's trace."""
    script = "(chart, trace) => [[...chart.data[trace].x], [...chart.data[trace].y]]"
    return dict(zip(*page.eval_on_selector(selector, script, trace), strict=True))


def until(page, condition):
    """Playwright's own wait evaluates text, which the page's security policy forbids."""
    for _ in range(600):
        if page.evaluate(f"() => {{ try {{ return {condition} }} catch {{ return false }} }}"):
            return
        page.wait_for_timeout(100)
    raise AssertionError(condition)


def picture(page, name):
    page.screenshot(path=ROOT / f".tools/pictures/page-{name}.png", full_page=True)


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
