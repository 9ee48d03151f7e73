"""What the run store costs a step, and how fast the page opens a very long run, and very many.

python -m benchmarks.store [--only cost|page]
"""

import argparse
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import gradlens_otel as gl
from gradlens_otel.worker.storing.feeder import StoreFeeder
from tests.support.browser import chromium, serving
from tests.support.stored import Job, MadeUp

STEPS, LAYERS, SPIKE = 1_000_000, 500, 654_321
SERIES = ("gradient_norm", "weight_norm", "update_ratio", "activation_rms", "dead_units")


def cost(steps=30_000):
    """CPU time in the store's parts, on all threads. It is far below the noise of a whole step's time."""
    spent = [0.0]

    def timed(method):
        def call(*arguments, **options):
            began = time.thread_time()
            method(*arguments, **options)
            spent[0] += time.thread_time() - began

        return call

    StoreFeeder.add, StoreFeeder.flush = timed(StoreFeeder.add), timed(StoreFeeder.flush)
    job = Job()
    with tempfile.TemporaryDirectory() as directory:
        began = time.perf_counter()
        with gl.watch(job.model, serve=False, directory=directory) as monitor:
            job.train(monitor, steps, samples=64)
        pace = (time.perf_counter() - began) / steps
        size = (monitor.directory / "rank-0.sqlite").stat().st_size
    writing = monitor._session.health.guard("store").seconds
    print(f"Steps of {pace * 1e3:.2f} ms. A step costs the worker {spent[0] / steps * 1e6:.1f} us, ", end="")
    print(f"the store's thread {writing / steps * 1e6:.1f} us, and the disk {size / steps:.0f} bytes.")


def page(repeats=5):
    with tempfile.TemporaryDirectory() as directory:
        made = MadeUp(Path(directory, "long"), LAYERS)
        made.writer.db.execute("PRAGMA synchronous = OFF")
        while made.step < STEPS:
            made.add(2000, SPIKE, series=SERIES)
        made.close()
        size = made.writer.path.stat().st_size
        times = {"verdict": [], "curves": [], "zoomable": [], "heat map": []}
        with serving(directory) as url, chromium() as browser:
            for _ in range(repeats):
                tab = browser.new_context(
                    viewport={"width": 1280, "height": 900}
                ).new_page()  # nothing cached
                tab.add_init_script(_STOPWATCH)
                tab.goto(f"{url}?run=long", wait_until="commit")
                tab.wait_for_selector("body[data-ready]", state="attached", timeout=120_000)
                for seconds, milliseconds in zip(times.values(), tab.evaluate("window.seen"), strict=True):
                    seconds.append(milliseconds / 1000)
                in_curve = (
                    tab.evaluate(f"$('overview').data[0].y[$('overview').data[0].x.indexOf({SPIKE})]") == 50
                )
                in_map = tab.evaluate("Math.max(...$('heat').firstChild.data[0].z.at(-1))") > 2.99
                tab.context.close()
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    print(
        f"{STEPS:,} steps and {LAYERS} layers, {size / 1e6:.0f} MB. Median seconds from the request: ", end=""
    )
    print(", ".join(f"{name} {seconds:.2f}" for name, seconds in medians.items()) + ".")
    print(f"The one-step spike shows in the curve: {in_curve}; in the heat map: {in_map}.")
    return in_curve and in_map and max(medians.values()) <= 2


def table(runs=1000, repeats=5):
    """Each repeat has a new server, which has read nothing yet."""
    with tempfile.TemporaryDirectory() as directory:
        for number in range(runs):
            made = MadeUp(Path(directory, f"run-{number}"))
            made.writer.db.execute("PRAGMA synchronous = OFF")
            made.add(500)
            made.close()
        seconds = []
        with chromium() as browser:
            for _ in range(repeats):
                with serving(directory) as url:
                    tab = browser.new_context().new_page()
                    tab.goto(url, wait_until="commit")
                    tab.wait_for_selector("#runs td", timeout=120_000)
                    seconds.append(tab.evaluate("performance.now()") / 1000)
                    tab.context.close()
    print(f"The table of {runs:,} runs shows {statistics.median(seconds):.2f} seconds after the request.")
    return statistics.median(seconds) <= 2


_STOPWATCH = """
const stages = ["#verdict h2", "#overview .sketch", "body[data-overview]", "#heat .hm image"];
window.seen = [0, 0, 0, 0];
new MutationObserver(() => stages.forEach((selector, place) => {
  if (!seen[place] && document.querySelector(selector)) seen[place] = performance.now();
})).observe(document, { subtree: true, childList: true, attributes: true });
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("cost", "page"))
    only = parser.parse_args().only
    torch.set_num_threads(1)
    logging.getLogger("gradlens_otel").setLevel(logging.CRITICAL)
    if only != "page":
        cost()
    return int(only != "cost" and not all([page(), table()]))


if __name__ == "__main__":
    sys.exit(main())
