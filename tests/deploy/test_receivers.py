"""What real Alertmanager sends to PagerDuty and Slack from the shipped templates."""

import json
import subprocess
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from tests.deploy.test_chart import EVERYTHING, render
from tests.support.stack import SHIPPED_ALERTMANAGER
from tests.support.tools import running, tool, wait_for
from tests.support.web import answers, free_port


class Slack(BaseHTTPRequestHandler):
    """Alertmanager takes any other answer for a failure, and then sends no resolve."""

    def do_POST(self):
        self.server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(b"ok")


@pytest.fixture
def slack():
    with HTTPServer(("127.0.0.1", 0), Slack) as server:
        server.posts, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def from_the_file():
    receivers = {one["name"]: one for one in yaml.safe_load(SHIPPED_ALERTMANAGER.read_text())["receivers"]}
    return receivers["pagerduty"]["pagerduty_configs"][0], receivers["slack"]["slack_configs"][0]


def from_the_chart():
    everything, critical = render(*EVERYTHING)["AlertmanagerConfig"][0]["spec"]["receivers"]
    return critical["pagerdutyConfigs"][0], everything["slackConfigs"][0]


@pytest.mark.parametrize("templates", [from_the_file, from_the_chart])
def test_a_page_and_its_resolve_both_say_what_they_are_about(tmp_path, receiver, slack, templates):
    pager, chat = templates()
    both = {
        "pagerduty_configs": [{"url": receiver.url, "routing_key": "a", "description": pager["description"]}],
        "slack_configs": [
            {"api_url": slack.url, "send_resolved": True, "title": chat["title"], "text": chat["text"]}
        ],
    }
    route = {"receiver": "both", "group_by": ["run"], "group_wait": "0s", "group_interval": "1s"}
    config = {"route": route, "receivers": [{"name": "both", **both}]}
    (tmp_path / "config.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    command = [tool("alertmanager", "alertmanager"), f"--config.file={tmp_path}/config.yml"]
    command += [
        f"--storage.path={tmp_path}",
        "--cluster.listen-address=",
        f"--web.listen-address={address}",
    ]
    add = [tool("alertmanager", "amtool"), f"--alertmanager.url=http://{address}", "alert", "add"]
    add += ["alertname=GradlensRunDied", "run=tune", "--annotation=description=Gone"]
    with running(command, tmp_path / "log", lambda: answers(f"http://{address}/-/ready")):
        subprocess.run(add, check=True)
        wait_for(lambda: receiver.posts and slack.posts)
        subprocess.run([*add, f"--end={datetime.now(UTC).isoformat()}"], check=True)
        wait_for(lambda: len(receiver.posts) > 1 and len(slack.posts) > 1)
    summaries = {
        post.body["event_action"]: post.body["payload"]["summary"].strip() for post in receiver.posts
    }
    assert summaries == {"trigger": "Gone", "resolve": "Resolved: GradlensRunDied"}
    [resolved] = slack.posts[-1]["attachments"]
    assert (resolved["title"], "Gone" in resolved["text"]) == ("[resolved] tune", True)
