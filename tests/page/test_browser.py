"""The page in real Chromium."""

import time

import pytest

import gradlens_otel as gl
from tests.page.looking import address, drawn, fits, until
from tests.page.names import HOSTILE
from tests.support.stored import Job, stored
from tests.support.training import mlp, train


@pytest.mark.parametrize(("form", "scheme", "width"), [("served", "light", 1280), ("report", "dark", 380)])
def test_a_ruined_run(visit, served, runs, tmp_path, form, scheme, width):
    page = visit(address(served, runs, tmp_path, form, "ruined"), width, color_scheme=scheme)
    verdict = page.inner_text("#verdict")
    assert "NaN or infinity since step 301" in verdict
    assert "rollback to step 300" in verdict
    assert page.is_hidden("#trouble")
    assert fits(page)
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(background[4:].split(",")[0]) < 50) is (scheme == "dark")
    losses = drawn(page, "#overview")
    assert [losses[step] for step in range(1, 301)] == gl.open_run(runs / "ruined").steps()["loss"][
        :300
    ].tolist()
    assert list(drawn(page, "#overview", 1)) == list(range(301, 361))  # the crosses for NaN

    page.click("#incidents .incident")
    page.wait_for_selector("#recording .hm image")
    assert "The weights of layer 2 were not finite" in page.inner_text("#recording")
    assert page.evaluate("document.querySelectorAll('#recording .js-plotly-plot')[1].data[0].x.length") == 251
    page.click("#recording .heading button")

    page.locator("#layer h3", has_text="Output: median").scroll_into_view_if_needed()
    page.wait_for_selector("#layer .js-line", state="attached")  # the quantiles' bars
    assert page.inner_text("#layer h2") == "layer 2"
    page.click("#tree button[value='4']")
    until(page, "document.querySelector('#layer h2').textContent === 'layer 4'")

    page.select_option("#mark", "epoch=1")
    until(page, "$('overview').data[0].y.filter((value) => value != null).length === 100")
    assert [step for step, loss in drawn(page, "#overview").items() if loss] == list(range(101, 201))


@pytest.mark.parametrize("form", [pytest.param("served", marks=pytest.mark.slow), "report"])
def test_hostile_names_stay_text(visit, served, runs, tmp_path, form):
    page = visit(address(served, runs, tmp_path, form, HOSTILE[0]), 900)
    page.locator("#more").scroll_into_view_if_needed()
    page.wait_for_selector("#more .js-plotly-plot")
    page.click("#incidents .incident")
    page.wait_for_selector("#recording .hm image")
    assert page.is_hidden("#trouble")
    assert page.inner_text("#name") == HOSTILE[0]
    assert set(HOSTILE) <= set(page.locator("#more h3").all_text_contents())
    assert set(HOSTILE) <= set(
        page.eval_on_selector_all("#tree button", "all => all.map((one) => one.value)")
    )
    assert HOSTILE[0] in page.inner_text("#recording")
    assert page.locator("body img, main a, dialog a").count() == 0
    assert fits(page)


def test_an_empty_run(visit, served, runs, tmp_path):
    for form in ("served", "report"):
        page = visit(address(served, runs, tmp_path, form, "empty"))
        assert page.inner_text("#verdict") == "No step has been logged"
        assert page.is_hidden("#trouble")


def test_a_long_run_shows_its_spike_zooms_and_overlays_another(visit, served):
    page = visit(f"{served}?run=long")
    losses = drawn(page, "#overview")
    assert (losses[77_777], len(losses) < 2500) == (50, True)
    assert page.evaluate("Math.max(...$('heat').firstChild.data[0].z.at(-1))") == pytest.approx(3)
    assert page.locator("#ranks tr").count() == 3

    box = page.locator("#overview .nsewdrag").first.bounding_box()
    page.mouse.move(box["x"] + 0.51 * box["width"], box["y"] + 40)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.522 * box["width"], box["y"] + 40, steps=3)
    page.mouse.up()
    until(page, "$('overview').data[0].x[0] > 70000 && $('heat').firstChild.layout.xaxis.range[0] > 70000")
    steps = list(drawn(page, "#overview"))
    assert 77_777 in steps
    assert len(steps) > (steps[-1] - steps[0]) / 3
    page.mouse.dblclick(box["x"] + 200, box["y"] + 40, delay=30)
    until(page, "$('overview').data[0].x[0] === 1")

    page.select_option("#other", "ruined")
    until(page, "$('overview').data[0].x.length === 360")
    assert "Orange dots and crosses are ruined" in page.inner_text("#overview-note")


def test_the_live_page_follows_the_run_and_takes_the_token_as_a_password(visit, tmp_path):
    job = Job()
    with stored(job.model, tmp_path, serve=True, port=0, linger=0, token="sesame") as monitor:
        page = visit(monitor.url + "/", http_credentials={"username": "", "password": "sesame"})
        assert page.inner_text("#verdict") == "No step has been logged"
        job.train(monitor, 50)
        until(page, "$('overview').data[0].x.length === 50")
        assert page.inner_text("#verdict h2") == "Healthy"
        assert list(drawn(page, "#overview").values()) == job.losses
        job.train(monitor, 30)
        until(page, "$('overview').data[0].x.length === 80")
        page.evaluate(
            "() => { showSummary = async () => false }"
        )  # no later round may bring what this one has left behind
        until(page, "$('heat').firstChild.data[0].x.at(-1) === 80")
        page.close()


def test_a_notebook_shows_the_page_and_the_figure(visit, runs, tmp_path):
    run = gl.open_run(runs / "ruined")
    figure = run.plot()
    assert [trace.name for trace in figure.data][:4] == [
        "loss",
        "grad_norm",
        "samples_per_second",
        "learning_rate",
    ]
    assert [shape.x0 for shape in figure.layout.shapes] == [301]
    assert gl.open_run(runs / "empty").plot().data == ()
    (file := tmp_path / "notebook.html").write_text(
        f"<meta charset=utf-8>{run._repr_html_()}", encoding="utf-8"
    )
    frame = visit(file.as_uri(), ready=False).frame_locator("iframe")
    frame.locator("#heat .hm image").first.wait_for()
    assert "since step 301" in frame.locator("#verdict").inner_text()


def test_a_report_pairs_each_step_with_its_own_value_and_draws_samples_as_dots(visit, runs, tmp_path):
    run = gl.open_run(runs / "long")
    run.report(tmp_path / "report.html")
    page = visit((tmp_path / "report.html").as_uri())
    steps, layers, values = run.layers()
    stored_at = dict(zip(steps.tolist(), values.tolist(), strict=True))
    shown = page.evaluate(
        "(({ steps, rows }) => [[...steps], rows.map((row) => [...row])])(matrixOf(held.layers[0][1]))"
    )
    assert 100 < len(shown[0]) < len(steps)
    assert 77_777 in shown[0]
    for step, cells in zip(shown[0], zip(*shown[1], strict=True), strict=True):
        assert cells == pytest.approx(stored_at[step], rel=1e-6)

    page.evaluate("(name) => goToLayer(name)", layers[-1])
    until(page, "Math.max(...document.querySelector('#layer .js-plotly-plot').data[0].y) === 1000")
    assert page.locator("#layer .js-line").count() == 0
    page.evaluate("onZoom({ 'xaxis.range[0]': 77000, 'xaxis.range[1]': 78500 })")
    until(page, "$('overview').data[0].x.length < 400")
    assert page.evaluate("$('overview').data[0].mode") == "markers"
    assert drawn(page, "#overview")[77_777] == 50


def test_the_page_says_where_the_time_goes(visit, tmp_path):
    with gl.watch(model := mlp(), serve=False, directory=tmp_path) as monitor:
        for _ in monitor.track(map(time.sleep, [0.05] * 5)):
            train(model, monitor, 1)
        with monitor.phase(HOSTILE[0]):
            pass
    (run := gl.open_run(monitor.directory)).report(tmp_path / "report.html")
    page = visit((tmp_path / "report.html").as_uri(), 380)
    parts = page.locator("#timing td:first-child").all_text_contents()
    assert parts[:6] == ["data", "forward", "backward", "optimizer", "other", HOSTILE[0]]
    timing = run.timing()
    share = timing.seconds[timing.bottleneck] / timing.total_seconds
    assert page.evaluate("parseFloat(document.querySelector('.bar.warning').style.width)") == pytest.approx(
        100 * share, abs=0.01
    )
    assert (timing.advice in page.inner_text("#advice"), fits(page)) == (True, True)
