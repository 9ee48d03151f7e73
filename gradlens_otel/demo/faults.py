"""Faults that really happen. Each does the damage; none touches the monitor or its figures."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from gradlens_otel.catalog import Kind
from gradlens_otel.demo.training import DemoBatch, Training

STALL_AFTER = 2.0  # seconds; the default of ten minutes would make a dull demo


def _nothing(training: Training, batch: DemoBatch) -> None:
    pass


@dataclass(frozen=True)
class Fault:
    story: str
    kinds: tuple[Kind, ...]  # any of these is a fair finding
    strike: Callable[[Training, DemoBatch], object] = _nothing
    repeats: bool = False  # on every step from then on
    from_the_start: bool = False
    sigmoid: bool = False
    fp16: bool = False
    protect: str | None = None

    def training(self, model: str, seed: int) -> Training:
        return Training(model, seed, sigmoid=self.sigmoid, fp16=self.fp16)

    def onset(self, steps: int) -> int:
        return 1 if self.from_the_start else steps // 2 + 1

    def batches(self, training: Training, steps: int, at: int) -> Iterable[DemoBatch]:
        for step in range(1, steps + 1):
            batch = training.batch()
            if step == at or (self.repeats and step > at):
                with torch.no_grad():
                    self.strike(training, batch)
            yield batch


def _middle(training: Training) -> Any:
    return training.model.get_submodule(training.middle)


def _raise_learning_rate(training: Training, batch: DemoBatch) -> None:
    training.optimizer.param_groups[0]["lr"] *= 500


def _ramp_learning_rate(training: Training, batch: DemoBatch) -> None:
    training.optimizer.param_groups[0]["lr"] += 4e-4


def _spoil_batch(training: Training, batch: DemoBatch) -> None:
    (batch.inputs if batch.inputs.is_floating_point() else batch.weights)[0, 0] = torch.nan


def _spike_learning_rate(training: Training, batch: DemoBatch) -> None:
    strikes = vars(training)["strikes"] = vars(training).get("strikes", 0) + 1
    training.optimizer.param_groups[0]["lr"] *= {1: 500, 4: 1 / 500}.get(strikes, 1)


def _poison_weight(training: Training, batch: DemoBatch) -> None:
    _middle(training).weight[0, 0] = torch.nan


def _outgrow_fp16(training: Training, batch: DemoBatch) -> None:
    weight = _middle(training).weight
    weight.mul_(60_000 / weight.abs().max())  # each weight still fits; their sums do not


def _kill_relus(training: Training, batch: DemoBatch) -> None:
    bias = _middle(training).bias
    bias[len(bias) // 4 :] = -50


def _leave_out_layer(training: Training, batch: DemoBatch) -> None:
    left_out, group = set(_middle(training).parameters()), training.optimizer.param_groups[0]
    group["params"] = [parameter for parameter in group["params"] if parameter not in left_out]


def _forget_zero_grad(training: Training, batch: DemoBatch) -> None:
    training.zeroes_gradients = False


def _hang(training: Training, batch: DemoBatch) -> None:
    time.sleep(2 * STALL_AFTER)


def _leak(training: Training, batch: DemoBatch) -> None:
    vars(training).setdefault("kept", []).append(torch.ones(1 << 16))


_BLOW_UP: tuple[Kind, ...] = ("exploding_gradients", "loss_divergence")

FAULTS = {
    "high_lr": Fault(
        "a scheduler's bug makes the learning rate 500 times too high", _BLOW_UP, _raise_learning_rate
    ),
    "attention_growth": Fault(
        "the learning rate begins to climb, as in a warm-up to far too much",
        ("attention_growth",),
        _ramp_learning_rate,
        repeats=True,
    ),
    "rate_spike": Fault(
        'the learning rate is 500 times too high for three steps, with protect="rollback"',
        (),
        _spike_learning_rate,
        repeats=True,
        protect="rollback",
    ),
    "nan_batch": Fault("one batch holds a NaN", ("nonfinite",), _spoil_batch),
    "poisoned_weight": Fault("one weight becomes NaN", ("nonfinite",), _poison_weight),
    "fp16_overflow": Fault("a layer's output outgrows fp16", ("nonfinite",), _outgrow_fp16, fp16=True),
    "dying_relus": Fault(
        "three quarters of a layer's ReLUs are pushed below zero", ("dead_units",), _kill_relus
    ),
    "deep_sigmoid": Fault(
        "the model is twelve sigmoid layers deep", ("vanishing_gradients",), from_the_start=True, sigmoid=True
    ),
    "left_out_layer": Fault("a layer is left out of the optimizer", ("not_learning",), _leave_out_layer),
    "no_zero_grad": Fault("the loop stops calling zero_grad()", _BLOW_UP, _forget_zero_grad),
    "hung_loader": Fault("the data loader hangs", ("stall",), _hang),
    "memory_leak": Fault("every step keeps 256 kB alive", ("memory_growth",), _leak, repeats=True),
    "none": Fault("nothing goes wrong", ()),
}
