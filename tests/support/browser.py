"""The system's Chromium, driven by Playwright."""

import contextlib
import shutil
import subprocess
import sys

from tests.support.tools import missing, wait_for
from tests.support.web import answers, free_port


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright  # `make test` has none, and uses `serving`

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        missing("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@contextlib.contextmanager
def serving(directory):
    """`gradlens-otel serve`, and its address."""
    port = free_port()
    command = [sys.executable, "-m", "gradlens_otel", "serve", str(directory), "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: answers(f"http://127.0.0.1:{port}/healthz"), what="serve")
            yield f"http://127.0.0.1:{port}/"
        finally:
            process.kill()
