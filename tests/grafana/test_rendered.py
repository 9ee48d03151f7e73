"""The dashboards as Grafana's front-end libraries draw them, over real Prometheus. Pictures stay in .tools/pictures."""

import contextlib
import shutil
import time
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest

from gradlens_otel.rules.alerts import render
from gradlens_otel.rules.options import RuleOptions
from tests.grafana.fleet import DEAD, EXPLODED, FINISHED, HEALTHY, LOOPING, RUINED, fleet
from tests.support.browser import chromium
from tests.support.stack import Stack
from tests.support.tools import ROOT, missing, output_of, tool, wait_for
from tests.support.web import fetch

pytestmark = pytest.mark.slow

PICTURES = ROOT / ".tools/pictures"
PAGE = """<!doctype html><meta charset="utf-8"><link rel="stylesheet" href="/page.css">
<div id="root" style="display:flex;min-height:100vh;padding:8px"></div><script src="/page.js"></script>"""
LAPTOP = 1366


@pytest.fixture(scope="module")
def show(tmp_path_factory):
    folder, began = tmp_path_factory.mktemp("render"), time.time()
    node = shutil.which("node") or missing("Node.js is not installed")
    bundle = Path(__file__).with_name("render") / "bundle.mjs"
    output_of(node, bundle, tool("grafana-render", "node_modules"), folder / "page.js")
    (folder / "rules.yml").write_text(render(RuleOptions(died_after="5s")))
    PICTURES.mkdir(exist_ok=True)

    def answer(route):
        address = urlsplit(route.request.url)
        if address.path.startswith("/prometheus"):
            status, body = fetch(f"{stack.url}{address.path.removeprefix('/prometheus')}?{address.query}")
            return route.fulfill(status=status, body=body, content_type="application/json")
        if address.path.startswith("/dashboards"):
            return route.fulfill(path=ROOT / f"grafana{address.path}")
        if address.path.startswith("/page."):
            return route.fulfill(path=f"{folder}{address.path}")
        return route.fulfill(body=PAGE if address.path.startswith("/d/") else "", content_type="text/html")

    def draw(board, run=None, picture=None, query=None):
        page, errors = browser.new_page(viewport={"width": LAPTOP, "height": 900}), []
        page.on("pageerror", lambda error: errors.append(error))
        page.route("**/*", answer)
        query = query or urlencode({"from": int(1000 * began), "to": int(1000 * ended), "var-run": run or ""})
        page.goto(f"http://127.0.0.1/d/gradlens-{board}?{query}")
        done = -1
        while done != (
            done := page.evaluate("queries.pending || queries.done < 5 ? Math.random() : queries.done")
        ):
            assert not errors
            page.wait_for_timeout(1500)
        page.screenshot(path=PICTURES / f"{picture or board}.png", full_page=True)
        assert (errors, page.evaluate("queries.errors")) == ([], [])
        return page

    with contextlib.closing(Stack(folder, "prometheus-3", folder / "rules.yml")) as stack:
        began = time.time()
        with fleet(stack, folder):
            for run in (DEAD, LOOPING, EXPLODED):
                wait_for(lambda run=run: stack.pages(run), what=f"the page of {run}")
            ended = time.time()
            draw.stack, draw.ended = stack, int(1000 * ended)
        with chromium() as browser:
            yield draw


def panel(page, title):
    return page.locator(f'[data-testid="data-testid Panel header {title}"]').first


def colour_of(tile):
    style = tile.locator("[style*=background]").last.evaluate("(one) => getComputedStyle(one).background")
    red, green, blue = map(int, style.split("rgb(")[1].split(")")[0].split(","))
    return "green" if green > 1.3 * max(red, blue) else "other"


@pytest.mark.parametrize(
    ("run", "status"),
    [
        (HEALTHY, "Healthy"),
        (EXPLODED, "Critical"),
        (DEAD, "Dead"),
        (LOOPING, "Crash loop"),
        (FINISHED, "Finished"),
        (RUINED, "Critical"),
    ],
)
def test_a_runs_tile_says_how_it_stands_and_is_green_only_if_healthy(show, run, status):
    tile = panel(show("run", run, f"run-{run[:3]}"), "Status")
    assert (tile.inner_text().split("\n")[-1], colour_of(tile) == "green") == (status, status == "Healthy")


def test_no_data_is_not_green(show):
    tile = panel(show("run", picture="run-no-data", query="from=0&to=1000000"), "Status")
    assert ("No data" in tile.inner_text(), colour_of(tile)) == (True, "other")


def test_the_pages_link_opens_on_the_incident_with_its_whole_message(show):
    alert = show.stack.pages(EXPLODED)[-1]
    page = show(
        "run",
        picture="run-from-link",
        query=urlsplit(alert["annotations"]["dashboard_url"]).query.replace("now", str(show.ended)),
    )
    cell = panel(page, "Open incidents").get_by_text("Last healthy checkpoint").first
    assert cell.evaluate("(one) => one.scrollWidth <= one.clientWidth + 1 && one.clientHeight > 40")
    assert "exploding_gradients" in panel(page, "Incident history").inner_text()


def test_a_runs_board_tells_its_attempts_its_time_and_the_batch_behind_a_nan(show):
    looping = show("run", LOOPING, "run-attempts")
    rows = panel(looping, "Earlier attempts").inner_text()
    assert (rows.count("RuntimeError"), rows.count("101 to 135")) == (3, 3)
    assert "backward" in panel(looping, "Where the time goes").inner_text()
    said = panel(show("run", RUINED), "What the incidents said").inner_text()
    assert "In the batch of step 481, row 3 stands out" in said


def test_the_fleet_fits_a_laptop_with_trouble_first_and_ended_runs_last(show):
    runs = panel(show("fleet"), "Runs")
    links = runs.locator("a").all()
    names = [link.inner_text() for link in links]
    assert (names[:2], names[-2:]) == ([LOOPING, DEAD], [HEALTHY, FINISHED])
    variables = parse_qs(urlsplit(links[-2].get_attribute("href")).query, keep_blank_values=True)
    assert [variables[f"var-{name}"] for name in ("run", "job", "namespace")] == [
        [HEALTHY],
        ["any-name"],
        [""],
    ]
    last = runs.get_by_role("columnheader").last.bounding_box()
    assert last["x"] + last["width"] <= LAPTOP


@pytest.mark.parametrize(
    ("board", "title", "shown"),
    [("layers", "Largest gradients", "blocks.2.0"), ("ranks", "Parts", "unknown_device")],
)
def test_the_other_dashboards_have_figures_of_a_readable_length(show, board, title, shown):
    text = panel(show(board, EXPLODED), title).inner_text()
    assert shown in text
    assert max(len(word) for word in text.split() if word[0].isdigit()) < 10
