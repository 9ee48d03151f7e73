"""Many ranks and one webhook, over torch's own store."""

import threading
from dataclasses import replace
from datetime import timedelta

import pytest
from torch.distributed import TCPStore

from gradlens_otel.records import Failure, Verdict
from gradlens_otel_exporters.outputs import speaker
from tests.exporters.staged import EXPLOSION, STALL
from tests.support.ranks import end, start_ranks
from tests.support.tools import wait_for
from tests.support.web import free_port

ENDED = replace(EXPLOSION, resolved_step=90)


@pytest.fixture
def job(start, receiver, monkeypatch):
    monkeypatch.setattr(speaker, "HEAD_START_SECONDS", 0.5)
    server = TCPStore("127.0.0.1", free_port(), is_master=True, wait_for_workers=False)

    def to_server():
        return TCPStore("127.0.0.1", server.port, timeout=timedelta(seconds=20), wait_for_workers=False)

    def ranks(count=6, connect=to_server):
        settings = {"serve": False, "webhook": receiver.url, "world": count, "connect": connect}
        started = [start(rank=rank, **settings) for rank in range(count)]
        wait_for(lambda: connect is not to_server or all(one._store for one in speakers(started)))
        return started

    return ranks


def speakers(ranks):
    return [output._speaker for rank in ranks for output in rank.exporters._outputs.values()]


def posted(receiver, ranks, count):
    wait_for(lambda: len(receiver.posts) >= count and not any(one._offered for one in speakers(ranks)))
    return [(post.body["rank"], post.body["kind"], post.body["status"]) for post in receiver.posts]


def show(ranks, *incidents):
    for rank in ranks:
        for incident in incidents:
            rank.open(incident)


def test_what_all_see_is_one_post_and_what_one_sees_is_not_lost(job, receiver):
    show(ranks := job(), EXPLOSION)
    ranks[4].open(replace(STALL, number=2))
    assert posted(receiver, ranks, 2) == [(0, EXPLOSION.kind, "firing"), (4, "stall", "firing")]


def test_the_end_waits_for_the_last_rank_and_the_next_trouble_is_news_again(job, receiver):
    show(ranks := job(), EXPLOSION)
    show(ranks[:5], ENDED)
    ranks[0].open(replace(STALL, number=2))
    wait_for(lambda: all(not one._troubles for one in speakers(ranks[1:5])) and receiver.posts[1:])
    ranks[1].open(replace(STALL, kind="slowdown", number=4))
    assert [status for *_, status in posted(receiver, ranks, 3)] == ["firing"] * 3
    ranks[5].open(ENDED)
    assert posted(receiver, ranks, 4)[3:] == [(0, EXPLOSION.kind, "resolved")]
    show(ranks[2:4], replace(EXPLOSION, number=3))
    assert [rank in (2, 3) for rank, *_ in posted(receiver, ranks, 5)[4:]] == [True]


def test_a_trouble_that_is_over_at_once_is_still_posted_once(job, receiver):
    show(ranks := job(), EXPLOSION, ENDED)
    assert posted(receiver, ranks, 2) == [(0, EXPLOSION.kind, "firing"), (0, EXPLOSION.kind, "resolved")]


def test_a_rank_whose_trouble_is_graver_posts_that(job, receiver):
    show(ranks := job(), replace(EXPLOSION, severity="warning"))
    ranks[3].open(EXPLOSION)
    assert [rank for rank, *_ in posted(receiver, ranks, 2)] == [0, 3]


def test_what_a_killed_attempt_left_open_hides_nothing(job, receiver):
    show(killed := job(2), EXPLOSION)
    posted(receiver, killed, 1)
    (ranks := job(2))[1].open(EXPLOSION)
    assert [rank for rank, *_ in posted(receiver, ranks, 2)] == [0, 1]


def test_a_bad_end_is_posted_once_for_each_kind_of_exception(job, receiver):
    for number, rank in enumerate(ranks := job()):
        failure = Failure("KeyError" if number == 4 else "RuntimeError", "")
        rank.snapshot = replace(rank.snapshot, verdict=Verdict("critical", "It failed", failure=failure))
        rank.close("failed")
    assert posted(receiver, ranks, 2) == [(0, "run_ended", "firing"), (4, "run_ended", "firing")]


@pytest.mark.parametrize("store", ["none", "broken", "frozen"])
def test_without_an_answer_from_the_store_each_rank_posts(job, receiver, monkeypatch, store):
    monkeypatch.setattr(speaker, "PATIENCE_SECONDS", 0.1)
    thawed = threading.Event()
    connect = {"none": lambda: None, "broken": lambda: 1 / 0, "frozen": thawed.wait}[store]
    show(ranks := job(2, connect), EXPLOSION)
    try:
        assert sorted(rank for rank, *_ in posted(receiver, ranks, 2)) == [0, 1]
    finally:
        thawed.set()


@pytest.mark.extended
def test_real_ranks_post_once(receiver, tmp_path):
    """If rank 0 is later than its head start, two ranks post. So they keep in step, and that start is long."""
    script = f"""if True:
        import torch
        from gradlens_otel_exporters.outputs import speaker
        speaker.HEAD_START_SECONDS = 5
        from tests.support.training import mlp, train, watch
        torch.distributed.init_process_group("gloo")
        with watch(model := mlp(), webhook={receiver.url!r}) as monitor:
            model[0].weight.data[0] = torch.nan
            torch.distributed.barrier()
            train(model, monitor, 3)
            assert monitor.incidents()
            torch.distributed.barrier()"""
    ranks = start_ranks(3, ["-c", script], tmp_path)
    try:
        assert [rank.wait(120) for rank in ranks] == [0] * 3
    finally:
        end(ranks)
    assert [(post.body["rank"], post.body["kind"]) for post in receiver.posts] == [
        (0, "nonfinite"),
        (0, "run_ended"),
    ]
