"""Many runs, links, phones and paper, in real Chromium. Pictures stay in .tools/pictures."""

import itertools

import pytest

import gradlens_otel as gl
from tests.page.looking import fits, picture, until
from tests.page.names import HOSTILE
from tests.support.browser import serving
from tests.support.stored import Job, stored
from tests.support.tools import ROOT


@pytest.fixture(scope="module")
def url(many):
    with serving(many) as address:
        yield address


def names(page):
    return page.locator("#runs td:first-child").all_inner_texts()


def test_the_table_is_searched_sorted_and_opened_by_keyboard_and_back_returns_to_it(visit, url):
    page = visit(url)
    picture(page, "runs")
    assert (names(page)[:3], page.locator("img").count()) == ([HOSTILE[0], "hooked", "killed"], 0)
    page.get_by_role("button", name="Step").press("Enter")
    assert names(page)[:3] == [HOSTILE[0], "killed", "restarted"]
    page.fill("#search", "TEAM=speech")
    assert names(page) == ["base"]
    page.get_by_role("link", name="base").press("Enter")
    page.locator("#verdict.healthy").wait_for()
    page.go_back()
    page.locator("#runs").wait_for()
    assert (names(page), page.is_hidden("#overview")) == (["base"], True)


def test_the_table_follows_a_run_that_is_still_writing(visit, tmp_path):
    with serving(tmp_path) as address:
        page, job = visit(address, 380), Job()
        assert page.inner_text("#verdict") == "There are no runs here yet"
        with stored(job.model, tmp_path) as monitor:
            job.train(monitor, 41)
            page.locator("#runs tr", has_text="running").filter(has_text="41").wait_for()
        page.locator("#runs tr", has_text="finished").wait_for()
        assert fits(page)
        page.close()


def opened(form, visit, url, many, tmp_path, run, width=1280, **options):
    if form == "served":
        return visit(f"{url}?run={run}", width, **options)
    gl.open_run(many / run).report(tmp_path / "report.html", compare=gl.open_run(many / "base"))
    return visit((tmp_path / "report.html").as_uri(), width, **options)


@pytest.mark.parametrize("form", ["served", pytest.param("report", marks=pytest.mark.slow)])
def test_an_earlier_attempt_shows_how_it_ended(visit, url, many, tmp_path, form):
    page = opened(form, visit, url, many, tmp_path, "restarted")
    assert "failed with KeyError: 'lr'" in page.inner_text("#attempts")
    assert "After a crash, it was started again from step 50, losing 10 steps" in page.inner_text("#attempts")
    page.select_option("#attempt", "1")
    page.locator("#verdict.critical", has_text="KeyError after step 60").wait_for()
    until(page, "$('overview').data.some((one) => one.x.length === 60)")


@pytest.mark.parametrize("form", [pytest.param("served", marks=pytest.mark.slow), "report"])
def test_a_link_shows_the_same_comparison_zoom_and_block_and_back_undoes_the_last_change(
    visit, url, many, tmp_path, form
):
    page = opened(form, visit, url, many, tmp_path, "hooked")
    page.select_option("#other", "base")
    page.fill("#first", "100")
    page.press("#first", "Enter")
    page.select_option("#rows", "blocks")
    page.press("#tree button[value='blocks.1']", "Enter")
    page = visit(page.url, color_scheme="dark")
    page.locator("#layer").scroll_into_view_if_needed()
    page.wait_for_selector("#layer .js-plotly-plot")
    picture(page, "compared")
    assert "same up to step 120" in (parting := page.inner_text("#parting-section"))
    assert "most in blocks.1.feed_forward" in parting
    assert page.locator("#overview .legendtext").all_text_contents() == ["base", "hooked"]
    assert page.evaluate("$('overview').layout.xaxis.range[0]") == 100
    assert page.evaluate("$('heat').firstChild.layout.yaxis.ticktext") == [
        "blocks.0",
        "blocks.1",
        "blocks.2",
        "head",
    ]
    assert page.inner_text("#layer h2") == "blocks.1: its layers together"
    steps, layers, values = gl.open_run(many / "hooked").layers()
    within = values[list(steps).index(10), [name.startswith("blocks.1.") for name in layers]]
    assert page.evaluate(
        "source().layer('blocks.1').then((all) => all.get('gradient_norm')[0].y[9])"
    ) == pytest.approx((within**2).sum() ** 0.5, rel=1e-5)
    page.click("#whole")
    until(page, "$('overview').layout.xaxis.range[0] < 1")
    page.go_back()
    until(page, "$('overview').layout.xaxis.range[0] === 100")


def test_on_a_phone_labels_are_whole_and_apart_and_a_swipe_scrolls(visit, url):
    page = visit(f"{url}?run=hooked", 380, has_touch=True, is_mobile=True)
    picture(page, "phone")
    assert fits(page)
    ticks = page.locator("#heat .ytick text").all()
    assert "blocks.1.feed_forward" in [one.text_content() for one in ticks]
    assert min(one.bounding_box()["x"] for one in ticks) >= page.locator("#heat").bounding_box()["x"]
    boxes = [one.bounding_box() for one in page.locator("#overview .annotation-text").all()]
    assert len(boxes) == 5
    for a, b in itertools.combinations(boxes, 2):
        assert any(
            max(a[at], b[at]) >= min(a[at] + a[size], b[at] + b[size])
            for at, size in (("x", "width"), ("y", "height"))
        )
    page.locator("#overview").scroll_into_view_if_needed()
    before, box = page.evaluate("scrollY"), page.locator("#overview").bounding_box()
    touch, y = page.context.new_cdp_session(page), box["y"] + 300
    for kind, moved in (("touchStart", 0), *(("touchMove", 20 * n) for n in range(1, 9)), ("touchEnd", None)):
        points = [] if moved is None else [{"x": 200 - moved / 4, "y": y - moved}]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    until(page, f"scrollY > {before + 50}")
    assert page.evaluate("view.range") is None


PRINTED = """() => matchMedia("print").addEventListener("change", () => {
  const right = (one) => one.getBoundingClientRect().right - document.body.getBoundingClientRect().left;
  window.printed ??= {
    blank: document.querySelectorAll(".grid > div:not(:has(.scatterlayer path))").length,
    width: Math.max(...[...document.querySelectorAll("main :is(.main-svg, table, p, .incident)")].map(right)),
    label: getComputedStyle(document.querySelector("#overview .annotation .bg")).fill,
  };
})"""


def test_a_report_is_printed_with_all_its_charts_within_a4_and_in_light_colours(visit, url, many, tmp_path):
    page = opened("report", visit, url, many, tmp_path, "hooked", 1900, color_scheme="dark")
    assert page.locator(".grid > div:not(:has(.scatterlayer))").count() > 0
    page.evaluate(PRINTED)
    page.pdf(path=ROOT / ".tools/pictures/page-printed.pdf", format="A4")
    printed = page.evaluate("printed")
    assert (printed["blank"], printed["label"]) == (0, "rgb(255, 255, 255)")
    assert 600 < printed["width"] < 96 * 190 / 25.4  # within margins of a centimetre
    until(page, "$('overview').querySelector('.main-svg').clientWidth > 1200")
