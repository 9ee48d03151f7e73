"""Protection acts wholly, or stays out and says so once."""

import copy
import math

import pytest
import torch
from torch import nn

from tests.early.jobs import Job, pages, rollbacks, same
from tests.support.training import watch


def said(caplog, words):
    return sum(words in one for one in caplog.messages)


def largest(*modules):
    return max(one.abs().max().item() for module in modules for one in module.parameters())


class Probing(torch.optim.SGD):
    def step(self, closure=None):
        closure()
        return super().step(closure)


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, Probing])
def test_an_optimizer_that_searches_is_left_alone(kind, caplog):
    job, reference = Job(style="closure"), Job(style="closure")
    for one in (job, reference):
        one.optimizer = kind(one.model.parameters(), lr=1e-4)
    with watch(job.model, protect="rollback") as monitor:
        for number in range(14):
            monitor.log(job.step(number, weight=1e3 if number == 12 else 1))
    for number in range(14):
        reference.step(number, weight=1e3 if number == 12 else 1)
    same(job.model.state_dict(), reference.model.state_dict())
    assert said(caplog, f"protect is off, since {kind.__name__} looks at the gradient more than once") == 1


def test_an_update_that_there_is_no_room_to_undo_goes_through_and_pages(caplog):
    job = Job("filling")
    job.optimizer.state[job.model[0].weight]["table"] = torch.zeros(300_000)
    with watch(job.model, protect="skip", protect_megabytes=1) as monitor:
        for number in range(8):
            monitor.log(job.step(number, inputs=math.nan if number == 3 else 1))
    assert (pages(monitor), said(caplog, "no room to undo")) == (["nonfinite"], 1)


def test_master_weights_are_said_to_be_unprotected(caplog):
    job = Job()
    job.optimizer = torch.optim.SGD([one.detach().clone() for one in job.model.parameters()], 0.1)
    with watch(job.model, protect="skip") as monitor:
        for number in range(40):
            monitor.log(job.step(number))
    assert said(caplog, "protect does nothing so far") == 1


class Cached(nn.Module):
    """Remembers outside its buffer what it has built."""

    def __init__(self, persistent):
        super().__init__()
        self.built = None
        self.register_buffer("table", torch.zeros(1), persistent=persistent)

    def forward(self, x):
        if self.built != self.wanted:
            self.built, self.table = self.wanted, torch.full(self.wanted[:1], self.wanted[1])
        assert (len(self.table), self.table[0].item()) == self.built
        return x


@pytest.mark.parametrize(("persistent", "grown"), [(True, (9, 1.0)), (False, (9, 1.0)), (False, (4, 2.0))])
@pytest.mark.parametrize("protect", ["skip", "rollback"])
def test_a_cache_that_was_built_anew_stays(persistent, grown, protect):
    job = Job()
    job.model.append(cache := Cached(persistent))
    with watch(job.model, protect=protect) as monitor:
        for number in range(120):
            cache.wanted = grown if number >= 101 else (4, 1.0) if number else (2, 1.0)
            monitor.log(job.spiked_step(number))
    assert rollbacks(monitor) == (protect == "rollback")
    assert any("skipped" in one.message for one in monitor.incidents())


def test_a_rollback_takes_in_thawed_layers_an_average_and_all_that_the_optimizer_holds():
    job, unwatched = Job("lookahead"), nn.Linear(1, 1)
    watched, average = job.model, copy.deepcopy(job.model).requires_grad_(False)
    job.model = nn.Sequential(watched, unwatched)
    job.optimizer = type(job.optimizer)(job.model.parameters())
    for one in job.model.parameters():
        one.grad = torch.zeros_like(one)
    job.optimizer.zero_grad = lambda: job.model.zero_grad(set_to_none=False)
    watched[0].requires_grad_(False)
    with watch({"model": watched, "average": average}, protect="rollback") as monitor:
        for number in range(130):
            watched[0].requires_grad_(number >= 100)
            loss = job.spiked_step(number)
            for slow, fast in zip(average.parameters(), watched.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.1)
            monitor.log(loss)
    assert (rollbacks(monitor), pages(monitor)) == (1, [])
    assert largest(job.model, average) < 1.5


def test_frozen_weights_are_counted_once():
    job = Job()
    job.model[0].frozen = nn.Parameter(torch.ones(500_000), requires_grad=False)
    with watch(job.model, protect="rollback", protect_megabytes=3) as monitor:
        for number in range(120):
            monitor.log(job.spiked_step(number))
    assert (rollbacks(monitor), monitor.explain().verdict.level) == (1, "healthy")


@pytest.mark.parametrize("other", ["average", "optimizer"])
def test_no_rollback_while_something_unwatched_follows_the_run(other, caplog):
    job, extra = Job(), nn.Parameter(torch.ones(2))
    average, optimizer = torch.optim.swa_utils.AveragedModel(job.model), torch.optim.SGD([extra], 0.1)
    with watch(job.model, protect="rollback") as monitor:
        for number in range(140):
            loss = job.spiked_step(number)
            average.update_parameters(job.model) if other == "average" else optimizer.step()
            monitor.log(loss)
    assert (rollbacks(monitor), monitor.explain().verdict.level) == (0, "critical")
    assert said(caplog, "protect cannot roll back while") == 1


@pytest.mark.parametrize("how", ["load", "load, and accumulate", "data, and a new optimizer"])
def test_no_weights_come_back_from_an_earlier_fold(how):
    def folds(**settings):
        job = Job()
        start = {name: 3 * one for name, one in job.model.state_dict().items()}
        with watch(job.model, **settings) as monitor:
            for number in range(150):
                if number == 120 and how.startswith("load"):
                    job.model.load_state_dict(start)
                    for _ in range(12 * ("accumulate" in how)):
                        monitor.log(50.0)
                elif number == 120:
                    for name, one in job.model.named_parameters():
                        one.data.copy_(start[name])
                    job.optimizer = torch.optim.AdamW(job.model.parameters())
                monitor.log(job.step(number))
        return job.state()

    same(folds(protect="rollback"), folds())


def test_weights_that_are_clipped_at_every_step_are_still_protected():
    job = Job()
    with watch(job.model, protect="rollback") as monitor:
        for number in range(120):
            loss = job.spiked_step(number)
            with torch.no_grad():
                job.model[0].weight.clamp_(-9, 9)
            monitor.log(loss)
    assert (rollbacks(monitor), pages(monitor)) == (1, [])


def test_the_first_gradient_of_a_thawed_layer_is_no_outlier():
    job = Job()
    job.model[0].requires_grad_(False)
    with watch(job.model, protect="skip") as monitor:
        for number in range(40):
            if number == 30:
                job.model[0].requires_grad_(True).weight.register_hook(lambda gradient: 1e3 * gradient)
            monitor.log(job.step(number))
    assert job.state()[1][0]["step"] == 10


@pytest.mark.parametrize("excuse", ["restart", "setting", None])
def test_a_rise_that_would_not_page_is_not_rolled_back(excuse):
    job, detectors = Job(), {"loss_divergence": excuse != "setting"}
    with watch(job.model, protect="rollback", detectors=detectors) as monitor:
        for number in range(170):
            cooled = excuse == "restart" and 120 <= number < 150
            job.optimizer.param_groups[0]["lr"] = 1e-5 if cooled else 1e-4
            job.step(number)
            monitor.log(1 + 4 * 0.9**number + 0.01 * (number % 3) + (number >= 150))
    assert bool(rollbacks(monitor)) == (excuse is None)


def regression(protect, rows=lambda step: 64, spoil=None, after=lambda step, model: None, loader=False):
    torch.manual_seed(0)
    model, teacher = torch.nn.Linear(16, 1), torch.randn(16, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    sizes = [rows(step) for step in range(1, 151)]
    x = torch.randn(sum(sizes), 16)
    y = x @ teacher + 0.1 * torch.randn(len(x), 1)
    places = [one.tolist() for one in torch.arange(len(x)).split(sizes)]
    y[[one[0] for one in places]] += 1  # a hard sample in each batch
    if spoil:
        y[places[spoil - 1][0]] = 1e5
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_sampler=places)
    with watch(model, protect=protect) as monitor:
        for step, (x, y) in enumerate(batches if loader else list(batches), 1):
            (loss := (model(input=x) - y).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.log(loss)
            after(step, model)
    return [one.step for one in monitor.incidents() if one.kind == "protection"]


def swap_and_back(step, model, every=50):
    if step % every == 0:
        model.load_state_dict({name: one.clone() for name, one in model.state_dict().items()})


def test_outliers_are_skipped_soon_after_the_weights_were_swapped_for_an_evaluation():
    assert regression("skip", spoil=103, after=swap_and_back) == [103]


@pytest.mark.parametrize(("every", "said"), [(5, 1), (50, 0)])
def test_it_says_once_that_frequent_writes_leave_no_room_for_a_rollback(every, said, caplog):
    assert regression("rollback", after=lambda *both: swap_and_back(*both, every)) == []
    assert sum("keeps replacing the weights" in line for line in caplog.messages) == said


@pytest.mark.parametrize("loader", [False, True])
def test_a_short_batch_is_no_outlier_unless_it_is_bad(loader):
    options = {"rows": lambda step: 4096 if step < 100 or step % 20 else 1, "loader": loader}
    assert regression("skip", **options) == []
    assert regression("skip", spoil=140, **options) == [140]
