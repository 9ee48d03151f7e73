"""What the exporters must leave alone. Each check runs in a fresh interpreter, as it is about global state."""

import sys
import textwrap

from tests.support.tools import ROOT, output_of

_PRELUDE = """
from gradlens_otel import catalog
from tests.exporters.staged import EXPLOSION, StagedRun
from tests.support.web import fetch, free_port, scrape
"""


def check(code, *arguments):
    script = _PRELUDE + textwrap.dedent(code) + "print('checked')"
    assert (
        output_of(sys.executable, "-W", "error", "-c", script, *arguments, cwd=ROOT, timeout=60)
        == "checked\n"
    )


def test_logging_signals_random_state_and_global_providers_are_untouched(tmp_path):
    check(
        """
        import logging, random, signal, sys
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from prometheus_client import generate_latest

        logging.basicConfig(filename=sys.argv[1], filemode="w", level=logging.INFO, format="%(message)s")
        reader = InMemoryMetricReader()
        metrics.set_meter_provider(provider := MeterProvider([reader]))

        def state():
            loggers = map(logging.getLogger, ("", "uvicorn", "uvicorn.error", "uvicorn.access", "asyncio"))
            return (
                [(one.level, one.propagate, list(one.handlers)) for one in loggers],
                [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
                random.getstate(),
            )

        before = state()
        run = StagedRun()
        run.took([0.1] * 50)
        assert scrape(run.url).value(catalog.STEP) == 7 and fetch(run.url + "/nothing")[0] == 404
        assert state() == before
        assert metrics.get_meter_provider() is provider and reader.get_metrics_data() is None
        assert b"gradlens" not in generate_latest()
        logging.getLogger("uvicorn.error").info("the user's own server")
        run.close()
        logging.info("the user's last word")
        """,
        tmp_path / "log",
    )
    assert (tmp_path / "log").read_text() == "the user's own server\nthe user's last word\n"


def test_a_forked_child_holds_no_socket_and_cannot_end_the_outputs(tmp_path):
    check(
        """
        import http.client, os, sys, warnings
        import psutil

        warnings.simplefilter("ignore", DeprecationWarning)  # newer Pythons warn of any fork beside threads
        port = free_port()
        run = StagedRun(port=port, file_sd=sys.argv[1])
        kept_alive = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
        kept_alive.request("GET", "/healthz")
        kept_alive.getresponse().read()
        (ready, say_ready), (done, say_done) = os.pipe(), os.pipe()
        if (child := os.fork()) == 0:
            os.close(say_done)
            kept_alive.close()
            run.open(EXPLOSION)
            run.close()
            os.write(say_ready, b".")
            os.read(done, 1)
            os._exit(0)
        os.read(ready, 1)
        assert psutil.Process(child).net_connections("all") == []
        assert scrape(run.url).value(catalog.RUN_STATE, state="running") == 1
        assert len(os.listdir(sys.argv[1])) == 1
        run.close()
        assert kept_alive.sock.recv(1) == b""
        kept_alive.close()
        again = StagedRun(port=port)
        assert again.url == run.url
        again.close()
        os.close(say_done)
        os.waitpid(child, 0)
        """,
        tmp_path,
    )


def test_an_output_that_is_not_asked_for_is_not_imported():
    check(
        """
        import sys

        StagedRun(serve=False).close()
        assert not {"fastapi", "uvicorn", "opentelemetry", "urllib3", "torch"} & set(sys.modules)
        """
    )
