"""`gradlens-otel oncall`, with real Prometheus and Alertmanager, and stand-ins for Slack and a webhook."""

import base64
import contextlib
import json
import os
import sys
from datetime import UTC, datetime
from types import SimpleNamespace

import psutil
import pytest
import torch
import urllib3

from gradlens_otel.checkup.services import check_prometheus
from gradlens_otel_exporters.outputs import local_targets
from tests.support.tools import running, tool, wait_for
from tests.support.training import mlp, serve, train
from tests.support.web import Receiver, answers, as_another_user, fetch, free_port

# The shipped files are changed only to be quick, and the folder to leave the user's other runs alone.
QUICK = """
import sys
from pathlib import Path
from gradlens_otel.cli import main
from gradlens_otel_exporters.outputs import local_targets
local_targets.FOLDER = Path("targets").absolute()
module = sys.modules["gradlens_otel.cli.assets"]
files = module.bundled()
for name in (Path("deploy/prometheus/prometheus.yml"), Path("deploy/alertmanager/alertmanager.yml")):
    for old in (b": 15s", b": 10s", b": 1m"):
        files[name] = files[name].replace(old, b": 1s")
module.bundled = lambda: files
main()"""


@pytest.fixture(scope="module")
def oncall(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oncall")
    ports = {name: free_port() for name in ("prometheus", "alertmanager")}
    urls = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
    programs = (tool("prometheus-3", "prometheus"), tool("alertmanager", "alertmanager"))
    environment = os.environ | {
        "PATH": os.pathsep.join(map(os.path.dirname, programs)),
        "no_proxy": "127.0.0.1",
        "GRADLENS_TOKEN": "hush",
    }
    with contextlib.ExitStack() as started:
        slack, webhook = (started.enter_context(contextlib.closing(Receiver())) for _ in range(2))
        slack.statuses, webhook.statuses = [503], [404] * 2
        command = [sys.executable, "-c", QUICK, "oncall", "--test", "--slack", f"{slack.url}/hush"]
        command += [
            f"--webhook={webhook.url}/hush",
            *(f"--{name}-port={port}" for name, port in ports.items()),
        ]
        log = folder / "printed"
        process = started.enter_context(
            running(command, log, lambda: "Watching" in log.read_text(), env=environment)
        )
        started.callback(process.wait)
        started.callback(process.terminate)
        wait_for(lambda: log.read_text().count(" took GradlensTest") == 2, what="both to take the test")
        started.enter_context(pytest.MonkeyPatch.context()).setattr(
            local_targets, "FOLDER", folder / "targets"
        )
        yield SimpleNamespace(
            folder=folder, slack=slack, webhook=webhook, printed=log.read_text, pid=process.pid, **urls
        )


def test_the_test_says_who_took_it_and_who_did_not(oncall):
    assert "[critical] GradlensTest" in oncall.printed()
    assert "Slack did not take GradlensTest: HTTP status 503" in oncall.printed()
    assert oncall.printed().count("The webhook did not take GradlensTest: HTTP status 404") == 1


def test_a_run_is_found_and_paged_for_and_its_name_stays_text(oncall):
    with serve(model := mlp(), run="<!channel>", token="hush") as monitor:
        model[0].weight.data[0] = torch.nan
        train(model, monitor, 3)
        wait_for(
            lambda: "&lt;!channel&gt; on " in str(oncall.slack.posts) and "<!ch" in str(oncall.webhook.posts),
            90,
        )
    assert "<!" not in str(oncall.slack.posts)
    assert "[critical] GradlensNonFinite: Run <!channel> on " in oncall.printed()


def test_only_an_alert_whose_run_is_seen_to_go_on_is_called_resolved(oncall):
    def alerts(**more):
        labels = {"alertname": "GradlensRunDied", "severity": "critical", "job": "gradlens"}
        body = [{"labels": labels | {"run": run}, **more} for run in ("gone", "back")]
        assert urllib3.request("POST", f"{oncall.alertmanager}/api/v2/alerts", json=body).status == 200

    def told(status):
        posts = (post.body for post in list(oncall.webhook.posts) if post.body["status"] == status)
        return {post["groupLabels"]["run"] for post in posts}

    with serve(mlp(), run="back"):
        alerts()
        wait_for(lambda: {"gone", "back"} <= told("firing"))
        wait_for(lambda: '"back"' in fetch(f"{oncall.prometheus}/api/v1/query?query=gradlens_run_state")[1])
        alerts(endsAt=datetime.now(UTC).isoformat())
        wait_for(lambda: "[resolved] back" in str(oncall.slack.posts) and told("resolved"))
        alerts()  # a group's notifications are in order, so the end is through when this arrives
        wait_for(lambda: str(oncall.slack.posts).count("'title': '[firing] gone") == 2)
    assert (told("resolved"), "[resolved] gone" in str(oncall.slack.posts)) == ({"back"}, False)


def test_the_addresses_are_nowhere_to_be_read(oncall):
    process = psutil.Process(oncall.pid)
    seen = [oncall.printed(), fetch(f"{oncall.alertmanager}/api/v2/status")[1]]
    seen += [file.read_text() for file in oncall.folder.glob("*/*.log")]
    seen += [" ".join(one.cmdline()) for one in (process, *process.children())]
    assert (len(seen), "webhook_configs" in seen[1], "hush" in "".join(seen)) == (7, True, False)
    assert {file.stat().st_mode & 0o077 for file in (oncall.folder / "gradlens-oncall").iterdir()} == {0}


def test_only_what_the_users_runs_announce_is_scraped(oncall):
    config = json.loads(fetch(f"{oncall.prometheus}/api/v1/status/config")[1])["data"]["yaml"]
    assert (f"{oncall.folder}/targets/" in config, "19640" in config) == (True, False)


def test_doctor_finds_its_alertmanager(oncall):
    wait_for(lambda: list(check_prometheus(oncall.prometheus, None))[-1][:2] == ("alertmanager", "ok"))


def test_the_servers_behind_the_two_ports_ask_for_the_login(oncall):
    servers = psutil.Process(oncall.pid).children()
    ports = [
        one.laddr.port for server in servers for one in server.net_connections() if one.status == "LISTEN"
    ]
    assert [fetch(f"http://127.0.0.1:{port}/-/ready")[0] for port in ports] == [401, 401]


@pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="it takes root, on Linux, to be another user"
)
@pytest.mark.parametrize("server", ["prometheus", "alertmanager"])
def test_another_user_needs_the_login(oncall, server):
    url, name = (
        f"{getattr(oncall, server)}/-/ready",
        (oncall.folder / "gradlens-oncall/login").read_text().strip(),
    )
    login = {"Authorization": "Basic " + base64.b64encode(f"{name}:gradlens".encode()).decode()}
    assert answers(url)
    with as_another_user():
        assert (fetch(url)[0], fetch(url, login)[0]) == (401, 200)
