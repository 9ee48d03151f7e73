import base64
import time
from dataclasses import replace

import pytest

from gradlens_otel.guard import Health
from gradlens_otel.records import NO_VERDICT, Identity
from gradlens_otel_exporters.outputs.webhook import MAX_WAITING, Webhook
from tests.exporters.staged import EXPLOSION
from tests.support.tools import wait_for


def deliver(url, *incidents):
    """Post with short pauses, to the end, and give the guard."""
    guard = Health().guard("webhook")
    webhook = Webhook(url, Identity("a", "host"), guard, retry_after=(0.01, 0.01, 0.01))
    for incident in incidents:
        webhook.announce(incident, NO_VERDICT)
    webhook.end()
    webhook.wait(time.monotonic() + 20)
    return guard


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
    ("statuses", "posts", "errors"),
    [([503, 429, 408], 4, 0), ([500] * 9, 4, 1), ([404], 1, 1), ([302], 1, 1)],
)
def test_only_passing_trouble_is_retried_and_only_three_times(receiver, statuses, posts, errors):
    receiver.statuses = list(statuses)
    guard = deliver(receiver.url, EXPLOSION)
    assert (len(receiver.posts), guard.errors, guard.reason) == (posts, errors, "errors" * errors)


def test_failures_never_switch_the_webhook_off(receiver):
    receiver.statuses = [404] * 7
    guard = deliver(receiver.url, *[EXPLOSION] * 8)
    assert (len(receiver.posts), guard.errors, guard.reason) == (8, 7, "")


@pytest.mark.parametrize("path", ["/secret", "/secret with a space", "/secret-é"])
def test_the_address_is_never_logged(receiver, caplog, path):
    caplog.set_level("DEBUG")
    receiver.close()
    assert deliver(receiver.url + path, EXPLOSION).errors == 1
    assert "was not delivered" in caplog.text
    assert "secret" not in caplog.text


def test_an_address_that_hangs_blocks_neither_announcing_nor_closing(start, receiver):
    receiver.answering.clear()
    run = start(serve=False, webhook=receiver.url)
    run.open(EXPLOSION)
    wait_for(lambda: receiver.posts)
    began = time.monotonic()
    for _ in range(MAX_WAITING + 5):
        run.open(EXPLOSION)
    assert run.health.guard("webhook").errors == 5
    run.close()
    assert time.monotonic() - began < 5
