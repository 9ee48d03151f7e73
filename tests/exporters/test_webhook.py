import base64
import contextlib
import random
import time
from dataclasses import replace

import pytest

from gradlens_otel.records import NO_VERDICT, Change, Update
from gradlens_otel_exporters.outputs import webhook
from gradlens_otel_exporters.outputs.webhook import MAX_WAITING, Webhook
from tests.exporters.staged import EXPLOSION, context
from tests.support.tools import wait_for
from tests.support.web import Receiver, free_port


def deliver(url, *incidents, until=lambda: True):
    """Post with short pauses, to the end, and give the guard."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(webhook, "RETRY_AFTER_SECONDS", (0.01, 0.01, 0.01))
        patch.setattr(webhook, "CLOSING_RETRY_SECONDS", 0.01)
        output = Webhook(given := context(webhook=url))
        output.publish(Update([], [Change(incident, True, NO_VERDICT) for incident in incidents]))
        wait_for(until)
        output.close(time.monotonic() + 20)
    return given.guard


def test_an_incident_is_posted_as_it_opens_and_ends_but_not_one_that_is_only_info(start, receiver):
    run = start(serve=False, webhook=receiver.url.replace("//", "//ann:p%40ss@") + "/hook")
    for incident in (EXPLOSION, replace(EXPLOSION, severity="info"), replace(EXPLOSION, resolved_step=90)):
        run.open(incident)
    run.close()
    opened, ended = receiver.posts
    assert opened.path == "/hook"
    assert opened.headers["Authorization"] == "Basic " + base64.b64encode(b"ann:p@ss").decode()
    assert opened.body["text"] == (
        "[critical] exploding_gradients in run staged, layer blocks.7, from step 40. It is &lt;340x&gt; usual."
    )
    assert (opened.body["status"], ended.body["status"]) == ("firing", "resolved")


@pytest.mark.parametrize(
    ("statuses", "posts", "reason"),
    [([503, 429, 408, 500] * 5, 21, ""), ([404], 1, "errors"), ([302], 1, "errors")],
)
def test_only_passing_trouble_is_retried_and_for_as_long_as_it_lasts(receiver, statuses, posts, reason):
    receiver.statuses = list(statuses)
    before = random.getstate()
    guard = deliver(receiver.url, EXPLOSION, until=lambda: len(receiver.posts) >= posts)
    assert random.getstate() == before
    assert (len(receiver.posts), guard.errors, guard.status.reason) == (posts, len(statuses), reason)


def test_a_run_that_has_ended_gives_up(receiver):
    receiver.statuses = [503] * 1000
    assert deliver(receiver.url, EXPLOSION).status.reason == "errors"
    assert receiver.statuses


@pytest.mark.parametrize(("status", "order"), [(503, [1, 1, 1, 2]), (500, [1, 2, 1, 1])])
def test_only_a_post_that_may_itself_break_the_receiver_lets_other_incidents_pass(receiver, status, order):
    receiver.statuses = [status]
    incidents = (EXPLOSION, replace(EXPLOSION, resolved_step=90), replace(EXPLOSION, number=2))
    deliver(receiver.url, *incidents, until=lambda: len(receiver.posts) == 4)
    assert [post.body["number"] for post in receiver.posts] == order
    assert [post.body["status"] for post in receiver.posts if post.body["number"] == 1][-1] == "resolved"


def test_a_long_outage_costs_past_incidents_and_never_an_open_one(start, receiver):
    receiver.answering.clear()
    run = start(serve=False, webhook=receiver.url)
    for number in range(1, MAX_WAITING + 20):
        run.open(replace(EXPLOSION, number=number))
        if number not in (3, MAX_WAITING + 19):
            run.open(replace(EXPLOSION, number=number, resolved_step=90))
    receiver.answering.set()
    wait_for(lambda: len(receiver.posts) > MAX_WAITING - 1 and receiver.posts[-1].body["status"] == "firing")
    last = {post.body["number"]: post.body["status"] for post in receiver.posts}
    assert [number for number, status in last.items() if status == "firing"] == [3, MAX_WAITING + 19]


def test_failures_never_switch_the_webhook_off(receiver):
    receiver.statuses = [404] * 7
    guard = deliver(receiver.url, *[EXPLOSION] * 8)
    assert (len(receiver.posts), guard.errors, guard.status.reason) == (8, 7, "")


@pytest.mark.parametrize("path", ["/secret", "/secret with a space", "/secret-é", "0000/secret"])
def test_the_address_is_never_logged(receiver, caplog, path):
    caplog.set_level("DEBUG")
    receiver.close()
    assert deliver(receiver.url + path, EXPLOSION).status.reason == "errors"
    assert "was not delivered: " + ("Connection refused" if path[0] == "/" else "Location") in caplog.text
    assert "secret" not in caplog.text


def test_nor_is_it_logged_when_a_retry_works(receiver, caplog):
    caplog.set_level("DEBUG")
    receiver.statuses = [503]
    deliver(receiver.url + "/secret", EXPLOSION)
    assert (len(receiver.posts), "secret" in caplog.text) == (2, False)


@pytest.mark.parametrize("bypassed", [False, True])
def test_a_proxy_is_used_unless_the_host_is_excepted(receiver, monkeypatch, bypassed):
    with contextlib.closing(Receiver()) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("http://", "ann:p%40ss@"))
        monkeypatch.setenv("no_proxy", "127.0.0.1" if bypassed else "example.org")
        deliver(receiver.url + "/hook", EXPLOSION)
    seen = [
        [(post.path, post.headers.get("Proxy-Authorization")) for post in one.posts]
        for one in (receiver, proxy)
    ]
    proxied = (receiver.url + "/hook", "Basic " + base64.b64encode(b"ann:p@ss").decode())
    assert seen == ([[("/hook", None)], []] if bypassed else [[], [proxied]])


def test_a_proxy_sees_only_the_host_of_an_https_address(receiver, monkeypatch):
    monkeypatch.setenv("https_proxy", receiver.url)
    monkeypatch.setenv("no_proxy", "example.org")
    host = f"127.0.0.1:{free_port()}"
    assert deliver(f"https://{host}/secret", EXPLOSION).status.reason == "errors"
    assert set(receiver.tunnels) == {host}


def test_an_address_that_hangs_blocks_neither_announcing_nor_closing(start, receiver):
    receiver.answering.clear()
    run = start(serve=False, webhook=receiver.url)
    run.open(EXPLOSION)
    wait_for(lambda: receiver.posts)
    for _ in range(MAX_WAITING + 5):
        run.open(EXPLOSION)
    assert run.health.guard("webhook").errors == 5
    run.close()
    assert (len(receiver.posts), run.health.guard("webhook").errors) == (1, 6)  # the first still hangs
