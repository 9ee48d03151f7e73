"""The batch behind a NaN, a spike or a skipped update."""

import json
import math
import weakref
from functools import partial
from itertools import islice

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

import gradlens_otel as gl
from gradlens_otel.cli import main
from gradlens_otel.collectors.origin import batches as holding
from gradlens_otel.history.store.batch_files import write_batch
from tests.support.culprits import CULPRIT, dataset, fit, net
from tests.support.device import fake_device
from tests.support.training import watch


def blamed(monitor):
    return [one.batch for one in monitor.explain() if one.batch and one.batch.rows]


@pytest.mark.parametrize(
    ("options", "every"),
    [
        ({}, 1),
        ({}, 4),
        pytest.param({"num_workers": 2}, 2, marks=pytest.mark.extended),
        pytest.param({"num_workers": 2, "persistent_workers": True}, 1, marks=pytest.mark.extended),
    ],
)
def test_a_row_of_a_shuffled_dataset_is_named(options, every):
    model, data = net(), dataset()
    loader = DataLoader(data, 8, shuffle=True, generator=torch.Generator().manual_seed(2), **options)
    with watch(model) as monitor:
        list(islice(loader, 3))  # an epoch that is given up, with batches under way
        fit(model, monitor, loader, every)
    told = monitor.explain()[0]
    assert (told.cause, told.batch.indices, told.batch.how) == ("bad_batch", (CULPRIT,), "not finite")
    assert told.batch.step == told.incident.step
    assert f"dataset index {CULPRIT}" in told.incident.message


def test_the_order_of_the_batches_stays_the_same():
    def order():
        torch.manual_seed(5)
        return torch.cat([x for x, _ in DataLoader(dataset(None), 8, shuffle=True)] + [torch.rand(1, 8)])

    with watch(net()):
        watched = order()
    assert torch.equal(watched, order())


def test_without_a_loader_or_an_index_only_the_row_is_named():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(dataset())

    x, y = dataset().tensors
    for batches in (zip(x.split(8), y.split(8), strict=True), DataLoader(Stream(), 8)):
        with watch(model := net()) as monitor:
            fit(model, monitor, batches)
        [batch] = blamed(monitor)
        assert (batch.step, batch.rows, batch.indices) == (CULPRIT // 8 + 1, (CULPRIT % 8,), None)


def test_a_loop_that_fetches_ahead_has_the_right_step_named():
    def ahead(batches):
        last = next(batches)
        for batch in batches:
            yield last
            last = batch

    with watch(model := net()) as monitor:
        fit(model, monitor, ahead(iter(DataLoader(dataset(), 8))))
    assert [(one.step, one.indices) for one in blamed(monitor)] == [(CULPRIT // 8 + 1, (CULPRIT,))]


def test_a_spike_names_its_huge_row():
    with watch(model := net()) as monitor:
        fit(model, monitor, DataLoader(dataset(40.0, 1600, 1403), 8))
    [told] = monitor.explain()
    assert (told.incident.kind, told.batch.indices, told.batch.how) == ("spike", (1403,), "huge")


def test_a_huge_row_is_named_when_it_takes_some_steps_to_overflow():
    with watch(model := net()) as monitor:
        fit(model, monitor, DataLoader(dataset(1e5), 8))
    [told] = [one for one in monitor.explain() if one.incident.kind == "nonfinite"]
    assert (told.cause, told.batch.indices) == ("bad_batch", (CULPRIT,))
    assert told.batch.step == CULPRIT // 8 + 1 < told.incident.step


def test_each_skipped_update_names_its_row():
    data = dataset()
    data.tensors[1][CULPRIT + 8] = math.inf
    with watch(model := net(), protect="skip") as monitor:
        fit(model, monitor, DataLoader(data, 8))
    assert [one.indices for one in blamed(monitor)] == [(CULPRIT,), (CULPRIT + 8,)]
    assert all("dataset index" in one.message for one in monitor.incidents())


def test_a_batch_whose_labels_are_all_ignored_is_named():
    model, x, labels = nn.Linear(8, 3), torch.randn(160, 8), torch.randint(3, (160,))
    labels[::5], labels[120:124] = -100, -100
    with watch(model) as monitor:
        for inputs, targets in DataLoader(TensorDataset(x, labels), 4):
            (loss := F.cross_entropy(model(inputs), targets)).backward()
            model.zero_grad()
            monitor.log(loss)
    told = monitor.explain()[0]
    assert (told.batch.indices, told.batch.how) == ((120, 121, 122, 123), "every label ignored")
    assert (told.cause, told.operation) == ("bad_batch", "NllLossBackward0")


def test_what_sound_batches_had_too_is_no_evidence():
    """Rows of padding and a mask of infinity are in every batch, and then a weight is ruined."""
    model, (x, y) = net(), dataset(None).tensors
    x[::4] = 0
    masks = torch.zeros(len(x), 4).masked_fill(torch.rand(len(x), 4) < 0.05, -math.inf)

    def batches():
        for step, (inputs, targets, _) in enumerate(DataLoader(TensorDataset(x, y, masks), 8), 1):
            if step == 30:
                model[2].weight.data[0, 0] = math.nan
            yield inputs, targets

    with watch(model) as monitor:
        fit(model, monitor, batches())
    told = monitor.explain()[0]
    assert (told.cause, told.batch, told.operation) == ("corrupt_weights", None, None)


def lagging(device, batches, steps=3):
    device.lagging = True
    for count, batch in enumerate(batches):
        if count % steps == 0:
            device.catch_up()
        yield batch
    device.lagging = False
    device.catch_up()


@pytest.mark.parametrize("reused", [False, True], ids=["fresh", "reused_buffer"])
def test_on_a_device_the_batch_is_held_until_its_loss_is_known(monkeypatch, reused):
    """A buffer that has been filled again holds a later batch, which is not blamed for an earlier step."""
    device, model, buffer = fake_device(monkeypatch), net(), torch.zeros(8, 8)
    data = dataset()
    data.tensors[0][CULPRIT + 8] = math.nan
    data.tensors[0][CULPRIT + 16] = math.nan

    def collate(rows):
        x, y = map(torch.stack, zip(*rows, strict=True))
        return [buffer.copy_(x) if reused else x, y]

    with watch(model) as monitor:
        fit(model, monitor, lagging(device, DataLoader(data, 8, collate_fn=collate), 4))
    assert [one.indices for one in blamed(monitor)] == ([] if reused else [(CULPRIT,)])
    assert (device.waits, device.faults) == ([], [])


def test_a_sound_batch_is_let_go_at_the_end_of_its_step():
    with watch(model := net()) as monitor:
        fit(
            model, monitor, DataLoader(dataset(None), 80)
        )  # in its first steps, the monitor holds stack frames
        for _ in range(70):
            held = weakref.ref(x := torch.randn(8, 8))
            fit(model, monitor, [(x, 0)])
            del x
            assert held() is None


def test_a_device_that_lags_holds_no_more_than_the_limit(monkeypatch):
    device, held = fake_device(monkeypatch), []
    monkeypatch.setattr(holding, "HOST_BYTES", 4 * 1024)  # so 1,024 on a device, which is 4 batches
    device.lagging = True
    with watch(model := net()) as monitor:
        for _ in range(30):
            held.append(weakref.ref(x := torch.randn(8, 8)))
            fit(model, monitor, [(x, 0)])
        del x
        assert sum(one() is not None for one in held) == 4
        device.lagging = False


@pytest.mark.parametrize("save", [False, True])
def test_content_is_stored_only_when_asked_for(tmp_path, save):
    data = dataset()
    with watch(model := net(), store=True, directory=str(tmp_path), save_batches=save) as monitor:
        fit(model, monitor, DataLoader(data, 8))
    batch = gl.open_run(monitor.directory).explain()[0].batch
    assert batch == monitor.explain()[0].batch
    printed = json.loads(CliRunner().invoke(main, ["explain", str(monitor.directory), "--json"]).stdout)
    assert (printed["batch"]["indices"], printed["operation"]) == ([CULPRIT], "AddmmBackward0")
    content = data[CULPRIT - 1][0].numpy().tobytes()
    holders = [str(one) for one in tmp_path.rglob("*") if one.is_file() and content in one.read_bytes()]
    assert holders == [batch.path] * save
    if save:
        assert torch.load(batch.path, weights_only=True)["0"][batch.rows[0], 3].isnan()


def test_old_batches_make_room_for_new_ones(tmp_path):
    for step in range(5):
        write_batch(tmp_path, f"batches/rank-0-step-{step}.pt", bytes(100), 0, room=250)
    names = [one.name for one in (tmp_path / "batches").iterdir()]
    assert len(names) == 2
    assert "rank-0-step-4.pt" in names


def _by_label(rows):
    return sorted(rows, key=lambda row: -row[1])


class Sorting:
    def __call__(self, rows):
        return default_collate(_by_label(rows))


@pytest.mark.parametrize(
    ("collate", "exact"),
    [
        (lambda rows: default_collate(rows), True),
        (lambda rows: default_collate(sorted(rows, key=lambda row: -row[1])), False),
        (Sorting(), False),
        (partial(Sorting().__call__), False),
    ],
)
def test_a_collate_that_sorts_gives_the_places_of_the_whole_batch(collate, exact):
    with watch(model := net()) as monitor:
        fit(model, monitor, DataLoader(dataset(), 8, collate_fn=collate))
    first = CULPRIT // 8 * 8
    assert blamed(monitor)[0].indices == ((CULPRIT,) if exact else tuple(range(first, first + 8)))
    assert ("among dataset indices" in monitor.incidents()[0].message) != exact


@pytest.mark.parametrize("loaded", [False, True])
def test_a_finite_batch_is_not_blamed_for_a_logarithm_of_it_inside_the_model(loaded):
    class Logarithmic(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def forward(self, x):
            return self.layer(x.log())

    model, x = Logarithmic(), torch.rand(400, 4) + 1
    optimizer, x[333, 0] = torch.optim.SGD(model.parameters(), 0.01), -1
    with watch(model) as monitor:
        for batch in DataLoader(x, 8) if loaded else x.split(8):
            (loss := model(batch).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss)
    told = monitor.explain()[0]
    assert (told.cause, told.incident.step, told.batch.rows) == ("unsafe_operation", 333 // 8 + 1, ())
    assert any(line.startswith("The batch was finite") for line in told.evidence)


def test_a_collate_whose_attributes_are_its_options_is_asked_for_none():
    class Options(dict):
        __getattr__ = dict.__getitem__

        def __call__(self, rows):
            return default_collate(rows)

    with watch(model := net()) as monitor:
        fit(model, monitor, DataLoader(dataset(), 8, collate_fn=Options(padding=0)))
    assert blamed(monitor)[0].indices == (CULPRIT,)
