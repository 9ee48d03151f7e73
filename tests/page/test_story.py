"""What happened in a run, as the page tells it in real Chromium: actions, objectives, origins and attempts."""

import math
import re
import shutil

import pytest
import torch

import gradlens_otel as gl
from gradlens_otel.demo.empty_sample import EMPTY_SAMPLE
from tests.early.jobs import Job as Protected
from tests.page.looking import drawn, fits, picture, until
from tests.page.names import HOSTILE
from tests.page.sweep import train
from tests.support.browser import serving
from tests.support.stored import Job, stored

OBJECTIVE = f"eval_loss {HOSTILE[0]}"


@pytest.fixture(scope="module")
def stories(tmp_path_factory):
    directory, quiet = tmp_path_factory.mktemp("stories"), {"detectors": {"slowdown": False}}
    job = Protected()
    with stored(job.model, directory, run="saved", protect="rollback", **quiet) as monitor:
        for step in range(1, 301):
            monitor.log(job.step(step, weight=math.nan) if step in (40, 60) else job.spiked_step(step, 200))
    job = Job()
    with stored(job.model, directory, run="tuned", objective=OBJECTIVE, direction="minimize") as monitor:
        for value in (0.9, 0.7, 0.6512, 0.72, 0.8, 0.95, 1.4, 1.9):
            job.train(monitor, 20)
            monitor.log_metrics({OBJECTIVE: value})
    training = EMPTY_SAMPLE.training("transformer", seed=0)
    with stored(training.model, directory, run="demo", save_batches=True, **quiet) as monitor:
        for batch in EMPTY_SAMPLE.batches(training, 40, at=31):
            monitor.log(training.step(batch))
    train(directory, "twin", 150, **quiet)
    train(directory / "elsewhere", "twin", 150, fault="hook", **quiet)
    shutil.move(directory / "elsewhere/twin", directory / "twin~2")
    return directory


@pytest.fixture(scope="module")
def url(stories):
    with serving(stories) as address:
        yield address


def trace(page, chart, name):
    return page.eval_on_selector(chart, "(all, name) => all.data.find((one) => one.name === name).x", name)


def test_each_of_protections_actions_is_marked_on_the_curves_and_listed(visit, url, stories):
    page = visit(f"{url}?run=saved")
    picture(page, "protected")
    incidents = [one for one in gl.open_run(stories / "saved").incidents() if one.kind == "protection"]
    rollbacks = [one.step for one in incidents if "went back" in one.message]
    skips = [one.step for one in incidents if one.step not in rollbacks]
    assert (skips[:2], len(rollbacks)) == ([40, 60], 1)
    assert [trace(page, "#overview", name) for name in ("Update skipped", "Rollback")] == [skips, rollbacks]
    assert f"Protection acted in {len(incidents)} steps" in page.inner_text("#actions summary")
    page.locator("#overview .annotation", has_text="Rollback").click()
    page.locator("#recording", has_text="went back to its weights").wait_for()


def test_the_objective_is_the_first_curve_also_in_a_recording_and_its_best_is_a_logged_value(visit, url):
    page = visit(f"{url}?run=tuned")
    picture(page, "objective")
    assert page.locator("#overview .annotation-text", has_text=f"{OBJECTIVE}, the objective").count() == 1
    step, value = re.search(r"best at step (\d+), at ([\d.]+),", page.inner_text("#incidents")).groups()
    assert drawn(page, "#overview")[int(step)] == float(value) == 0.6512
    assert OBJECTIVE not in page.locator("#more h3").all_text_contents()
    page.click("#incidents .incident")
    page.wait_for_selector("#recording .hm image")
    assert drawn(page, "#recording .js-plotly-plot")[60] == 0.6512
    assert page.locator("body img").count() == 0


def test_the_default_demo_shows_the_layer_the_operation_and_the_sample(visit, stories, tmp_path):
    gl.open_run(stories / "demo").report(tmp_path / "report.html")
    page = visit((tmp_path / "report.html").as_uri(), 380)
    *told, file = page.locator("#verdict .origin b").all_text_contents()
    assert (told, fits(page)) == (["blocks.0.attention", "SoftmaxBackward0", "dataset index 485"], True)
    assert any(not rows[5].any() for rows in torch.load(stories / "demo" / file, weights_only=True).values())
    page.click("#incidents .incident")
    page.locator("#recording .origin", has_text="step 31, row 5: all zero").wait_for()


@pytest.mark.parametrize("form", ["served", pytest.param("report", marks=pytest.mark.slow)])
def test_a_comparison_tells_two_runs_of_one_name_apart_and_shows_the_others_nan(
    visit, url, stories, tmp_path, form
):
    address = f"{url}?run=twin&other=twin~2"
    if form == "report":
        gl.open_run(stories / "twin").report(tmp_path / "a.html", compare=gl.open_run(stories / "twin~2"))
        address = (tmp_path / "a.html").as_uri()
    page = visit(address)
    picture(page, "twins")
    assert page.locator("#overview .legendtext").all_text_contents() == ["twin~2", "twin"]
    assert "NaN or infinity at step 140" in page.inner_text("#parting-section")
    assert trace(page, "#overview", "NaN or infinite in twin~2") == list(range(140, 151))


def test_a_report_compares_the_attempt_that_it_shows(visit, many, tmp_path):
    gl.open_run(many / "restarted").report(tmp_path / "a.html", compare=gl.open_run(many / "base"))
    page = visit((tmp_path / "a.html").as_uri())
    assert "same up to step 51" in page.inner_text("#parting-section")
    page.select_option("#attempt", "1")
    page.locator("#parting-section", has_text="do not part in the 60 steps").wait_for()


def test_attempts_lie_on_one_axis_and_nothing_of_a_run_stays_under_another(visit, tmp_path):
    for name, first in (("a", 51), ("b", 31)):  # both make the same steps in the end
        train(tmp_path, name, 60, fails=True, saves=(30, 50), detectors={"bad_resume": False})
        train(tmp_path, name, 101 - first, first=first, saves=(80,), detectors={"bad_resume": False})
    spans = "(all) => all.map((one) => [one.style.left, one.style.width].map((end) => parseFloat(end) || 0))"
    with serving(tmp_path) as address:
        page = visit(f"{address}?run=a")
        picture(page, "attempts")
        assert page.eval_on_selector_all(".track .bar", spans) == [[0, 50], [50, 10], [50, 50]]
        assert page.eval_on_selector_all(".track span", spans) == [[30, 0], [50, 0], [80, 0]]
        page.focus("#attempts")
        left = page.evaluate("() => { go(only('b')); return $('attempts').innerHTML + $('heat').innerHTML }")
        assert left == ""
        until(page, "$('attempts').textContent.includes('steps 31 to 100') && $('heat').firstChild.data")
        assert page.eval_on_selector_all(".track .bar", spans) == [[0, 30], [30, 30], [30, 70]]
        page.close()


def test_a_chart_keeps_its_height_when_the_window_is_resized(visit, url):
    page = visit(f"{url}?run=saved")
    heights = "() => [...document.querySelectorAll('main .js-plotly-plot')].map((one) => one.offsetHeight)"
    before = page.evaluate(heights)
    page.evaluate("Promise.all([...document.querySelectorAll('.js-plotly-plot')].map(Plotly.Plots.resize))")
    assert page.evaluate(heights)[:2] == before[:2]
    assert min(before) > 0
    assert page.get_attribute("#verdict h2", "data-level") == "healthy"
    assert "Rollback" in page.locator("#actions .incident").first.text_content()
