"""What real Alertmanager sends to PagerDuty and Slack from the shipped templates."""

import contextlib
import subprocess
from datetime import UTC, datetime

import pytest
import yaml

from tests.deploy.test_chart import EVERYTHING, render
from tests.support.stack import SHIPPED_ALERTMANAGER
from tests.support.tools import output_of, running, tool, wait_for
from tests.support.web import Receiver, answers, free_port


@pytest.fixture
def slack():
    with contextlib.closing(Receiver()) as server:
        server.body = b"ok"  # Alertmanager takes any other answer for a failure
        yield server


def from_the_file():
    receivers = {one["name"]: one for one in yaml.safe_load(SHIPPED_ALERTMANAGER.read_text())["receivers"]}
    return receivers["pagerduty"]["pagerduty_configs"][0], receivers["slack"]["slack_configs"][0]


def from_the_chart():
    everything, critical, *_ = render(*EVERYTHING)["AlertmanagerConfig"][0]["spec"]["receivers"]
    return critical["pagerdutyConfigs"][0], everything["slackConfigs"][0]


@pytest.mark.parametrize("templates", [from_the_file, from_the_chart])
def test_a_page_and_its_resolve_both_say_what_they_are_about(tmp_path, receiver, slack, templates):
    pager, chat = templates()
    both = {
        "pagerduty_configs": [{"url": receiver.url, "routing_key": "a", "description": pager["description"]}],
        "slack_configs": [
            {
                "api_url": slack.url,
                "send_resolved": True,
                **{name: chat[name] for name in ("title", "text", "fallback", "color")},
            }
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
    add += ["alertname=GradlensNonFinite", "run=<!here>", "--annotation=description=a<b&c"]
    with running(command, tmp_path / "log", lambda: answers(f"http://{address}/-/ready")):
        subprocess.run(add, check=True)
        wait_for(lambda: receiver.posts and slack.posts)
        subprocess.run([*add, f"--end={datetime.now(UTC).isoformat()}"], check=True)
        wait_for(lambda: len(receiver.posts) > 1 and len(slack.posts) > 1)
    summaries = {
        post.body["event_action"]: post.body["payload"]["summary"].strip() for post in receiver.posts
    }
    assert summaries == {"trigger": "a<b&c", "resolve": "No longer firing: GradlensNonFinite"}
    [first], [last] = (post.body["attachments"] for post in slack.posts)
    assert (first["title"], last["title"]) == ("[firing] &lt;!here&gt;", "[no longer firing] &lt;!here&gt;")
    assert (first["color"], last.get("color", ""), "a&lt;b&amp;c" in last["text"]) == ("danger", "", True)
    assert "<" not in str((first, last))


def routing_of_the_chart():
    """In Alertmanager's own words, as the operator would write it."""
    spec = render(*EVERYTHING)["AlertmanagerConfig"][0]["spec"]
    routes = [
        one | {"matchers": [f'{m["name"]}{m["matchType"]}"{m["value"]}"' for m in one.get("matchers", ())]}
        for one in spec["route"]["routes"]
    ]
    ends = {
        one["name"]: [each["sendResolved"] for key in one if key != "name" for each in one[key]]
        for one in spec["receivers"]
    }
    return {
        "route": {"receiver": "everything", "routes": routes},
        "receivers": [{"name": one} for one in ends],
    }, ends


def routing_of_the_file():
    config = yaml.safe_load(SHIPPED_ALERTMANAGER.read_text())
    return config, {
        one["name"]: [each.get("send_resolved", True) for key in one if key != "name" for each in one[key]]
        for one in config["receivers"]
    }


@pytest.mark.parametrize("routing", [routing_of_the_file, routing_of_the_chart])
@pytest.mark.parametrize(
    ("alert", "severity", "ends"),
    [
        ("RunDied", "critical", [False] * 3),
        ("CrashLoop", "critical", [False] * 3),
        ("EndUnseen", "warning", [False] * 2),
        ("NonFinite", "critical", [True] * 3),
    ],
)
def test_no_receiver_hears_that_the_alert_of_an_ended_run_has_expired(
    tmp_path, routing, alert, severity, ends
):
    config, sends_ends = routing()
    (file := tmp_path / "config.yml").write_text(yaml.safe_dump(config))
    test = (tool("alertmanager", "amtool"), "config", "routes", "test", f"--config.file={file}")
    names = output_of(*test, f"alertname=Gradlens{alert}", f"severity={severity}").strip().split(",")
    assert [one for name in names for one in sends_ends[name]] == ends
