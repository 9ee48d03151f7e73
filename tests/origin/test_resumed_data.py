"""What a resumed attempt learns by holding its batches against the last one's."""

import copy
import re
from itertools import chain, islice

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import gradlens_otel as gl
from benchmarks.causes.planted import Division
from tests.support.culprits import dataset, fit, net
from tests.support.device import fake_device
from tests.support.training import watch

X, Y = dataset(None, rows=1600).tensors
BATCHES = list(zip(X.split(8), Y.split(8), strict=True))


def attempt(folder, model, batches, first=1):
    with watch(model, store=True, run="job", directory=str(folder)) as monitor:
        assert monitor.directory  # so the store has been read
        fit(model, monitor, batches, first=first)
    stored = gl.open_run(monitor.directory).explain()
    assert stored.notes == monitor.explain().notes
    return stored


def shuffled(seed=0, rows=1600):
    return DataLoader(dataset(None, rows), 8, shuffle=True, generator=torch.Generator().manual_seed(seed))


def by_hand(epochs):
    order = torch.Generator().manual_seed(0)
    for _ in range(epochs):
        yield from ((X[rows], Y[rows]) for rows in torch.randperm(640, generator=order).split(8))


@pytest.mark.parametrize(
    ("before", "after", "repeats"),
    [
        (lambda: islice(shuffled(), 160), lambda: islice(shuffled(), 20), True),
        (lambda: BATCHES[:160], lambda: BATCHES[:20], True),
        (lambda: BATCHES[:160], lambda: BATCHES[160:], False),
        (lambda: islice(shuffled(), 160), lambda: islice(shuffled(1), 20), False),
        (lambda: shuffled(rows=1280), lambda: islice(shuffled(rows=1280), 20), False),
        (lambda: chain(BATCHES[:80], BATCHES[:80]), lambda: BATCHES[:20], False),
        (lambda: by_hand(2), lambda: islice(by_hand(1), 20), False),
    ],
    ids=["same_seed", "same_list", "goes_on", "new_seed", "next_epoch", "epochs_of_a_list", "epochs_by_hand"],
)
def test_a_loader_that_begins_anew_is_told_of_unless_the_run_has_epochs(tmp_path, before, after, repeats):
    attempt(tmp_path, model := net(), before())
    told = attempt(tmp_path, model, after(), first=161)
    assert (
        bool(re.search(r"step 16(\d) has the same batch as step \1\.", " ".join(str(told).split())))
        == repeats
    )
    assert told.verdict.level == "healthy"


def test_steps_that_are_done_again_repeat_nothing(tmp_path):
    attempt(tmp_path, model := net(), BATCHES[:40])
    assert not attempt(tmp_path, model, BATCHES[3:40], first=4).notes


@pytest.mark.parametrize("on_device", [False, True], ids=["host", "device"])
@pytest.mark.parametrize(
    ("again", "skipped", "nudge", "words"),
    [
        (True, 0, 0, "went bad again, on the same batch. That points to the data or the code. The first"),
        (False, 0, 0, "on the same batch and weights. That points to hardware or a race."),
        (False, 5, 0, "on another batch. That does not decide"),
        (False, 0, 0.1, "on the same batch but other weights."),
    ],
    ids=["again", "gone", "other_batch", "other_weights"],
)
def test_the_step_that_went_bad_is_looked_at_closely(
    tmp_path, monkeypatch, on_device, again, skipped, nudge, words
):
    if on_device:
        fake_device(monkeypatch)
    model, saved = nn.Sequential(nn.Linear(8, 8), Division(), nn.Linear(8, 1)), {}

    def batches(first, fails, skipped=0):
        for step in range(first, 100):
            if step == 11 and first == 1:
                saved.update(copy.deepcopy(model.state_dict()))
            model[1].margin = float(not (fails and step == 90))
            yield BATCHES[step + skipped]

    first = attempt(tmp_path, model, batches(1, fails=True))[0]
    assert first.operation == (None if on_device else "DivBackward0")
    model.load_state_dict({name: one + nudge for name, one in saved.items()})
    told = attempt(tmp_path, model, batches(11, again, skipped), first=11)
    [note] = told.notes
    assert words in note
    assert note in told[0].evidence
    assert (told[0].cause == "not_reproduced") == ("hardware" in words)
    if again:
        assert (told[-1].operation, told[-1].first_layer) == ("DivBackward0", "1")


def test_a_new_run_of_the_same_name_waits_at_no_step(tmp_path, monkeypatch):
    device = fake_device(monkeypatch)
    for _ in range(2):
        told = attempt(tmp_path, net(), DataLoader(dataset(), 8))
    assert (told[0].incident.kind, told[0].operation, told.notes, device.waits) == ("nonfinite", None, [], [])
