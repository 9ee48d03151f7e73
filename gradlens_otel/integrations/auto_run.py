"""The steps and losses of one run, made out of backward passes and optimizers' turns."""

import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from gradlens_otel.catalog.parts import OTHER
from gradlens_otel.integrations.loop import Loop
from gradlens_otel.integrations.losses import Losses, OptimizerSlot, parameters_of
from gradlens_otel.integrations.rounds import Rounds
from gradlens_otel.integrations.sums import added, one_value
from gradlens_otel.integrations.trials import SHORT
from gradlens_otel.loop.engines.base import Engine


class AutoRun:
    """Under a scaler, a step ends only at `update()`, which a skipped step has too."""

    def __init__(self, loop: Loop, roots: Mapping[str, nn.Module], optimizers: Sequence[Optimizer]) -> None:
        self.loop, self._roots = loop, weakref.WeakValueDictionary(roots)
        self._watchers: list[weakref.ref[nn.Module]] = []
        self.losses = Losses(roots, optimizers)
        self.first_step = 0
        self._numbered = False  # it is known which step the first is
        self.passes = 0  # backward, so far
        self.scaled = False
        self._foreign = False  # an optimizer of something else has stepped since the last pass
        self._ended: deque[object] = deque()  # the losses of steps that are not yet logged
        self._rounds = Rounds(self.losses.all)
        self._engine_loss: Tensor | None = None
        self._turns: dict[OptimizerSlot, int] = {}  # the pass after which each had its last

    @property
    def roots(self) -> list[nn.Module]:
        return list(self._roots.values())

    def hold_weakly(self) -> None:
        """A program that never asked for a monitor must get its memory back when it deletes the model."""
        self._watchers = [weakref.ref(root, self._on_deleted) for root in self.roots]
        self.loop.let_go()

    def backward(
        self, graphs: Sequence[Tensor], losses: Sequence[Tensor], scaled: bool
    ) -> Callable[[], None]:
        """Call before a pass, and what this gives after it."""
        if self._foreign:
            self._foreign = False
            self.losses.waiting.clear()
        self.passes += 1
        self.scaled = scaled
        self.loop.losses_arrived(graphs)
        return self.losses.backward(losses, graphs)

    @property
    def engine(self) -> Engine | None:
        return None if self.loop.tracker is None else self.loop.tracker.engine

    @property
    def steps_by_engine(self) -> bool:
        """The engine's own steps are the run's, in place of the optimizers'."""
        return (engine := self.engine) is not None and engine.stepper is not None

    def add_engine_loss(self, loss: object) -> None:
        self._engine_loss = added(self._engine_loss, one_value(loss))

    def engine_stepped(self) -> None:
        self._ended.append(self._engine_loss)
        self._engine_loss = None

    def on_step(self, optimizer: Optimizer) -> None:
        slot = self.losses.slots.get(optimizer) or self.losses.admit(optimizer)
        if slot is None or self._turns.get(slot) == self.passes:  # a wrapper reports the same update again
            return
        if slot in self._rounds.turns:
            self._end_step()
        if slot.version is None and self.loop.step - self.first_step >= SHORT:
            self.loop.monitor.rebaseline()  # another stage begins, with another loss
        self._turns[slot] = self.passes
        self.losses.claim(slot)
        self._rounds.turns.add(slot)
        if not self.scaled and self._rounds.is_complete:
            self._end_step()

    def scaler_updated(self) -> None:
        if self.losses.waiting and not (
            self._foreign or self.passes in self._turns.values()
        ):  # the scaler has a `step` of its own
            for optimizer in list(self.losses.slots):
                self.on_step(optimizer)
        if self._rounds.is_complete:
            self._end_step()

    def note_foreign(self) -> None:
        """It is no step of this run, but the process is at work."""
        with self.loop.monitor.phase(OTHER):
            self._foreign = True

    def log(self) -> None:
        """Apart from the rest, since a callback of the user's may stop the training from here."""
        if self._ended and not self._numbered:
            self._number(self.loop.steps_done())
        while self._ended:
            self.loop.log(self.loop.step + 1, self._ended.popleft())

    def is_left_for(self, optimizer: Optimizer) -> bool:
        """Whether this optimizer's step belongs to another training."""
        if not self._roots:
            return True
        if (slot := self.losses.slots.get(optimizer)) is not None:
            if slot.version is not None or self.loop.step - self.first_step < SHORT:
                return False
            # Models that were all made at the start get their turns. So do a policy and its values, but for one run.
            alone = all(one.version is None for reached in self.losses.waiting for one in reached)
            return alone and not self.loop.is_reinforcement
        if (slot := self.losses.known_slot(optimizer)) is not None:
            return slot.rewritten and self.loop.step - self.first_step >= SHORT
        own = {id(parameter) for root in self.roots for parameter in root.parameters()}
        return own.isdisjoint(map(id, parameters_of(optimizer)))

    def trained(self) -> list[Optimizer]:
        return [optimizer for optimizer, slot in self.losses.slots.items() if slot.version is not None]

    def unclaimed(self) -> list[Tensor]:
        waiting, self.losses.waiting = self.losses.waiting, {}
        return [loss for loss in waiting.values() if loss is not None]

    def begin_with(self, optimizer: Optimizer, losses: Sequence[Tensor], scaled: bool, steps: int) -> None:
        """With an update that was made before this run was opened, after `steps` earlier ones."""
        self._number(steps)
        self.backward((), losses, scaled)()
        self.on_step(optimizer)

    def close(self, error: BaseException | None) -> None:
        self._watchers.clear()
        try:
            if error is None:
                self._log_last()
        finally:
            self.loop.close(error)

    def _number(self, steps: int) -> None:
        self.first_step = self.loop.step = steps
        self._numbered = True

    def _on_deleted(self, _: object) -> None:
        if self._watchers and not self.roots:
            self._watchers = []
            self.loop.guard(self._log_last)
            self.loop.guard(self.loop.release_model)

    def _log_last(self) -> None:
        if self._rounds.turns:
            self._end_step()
            if isinstance(last := self._ended[-1], dict) and self.loop.step > self.first_step:
                self._ended.pop()  # a turn that no step came after
                self.loop.add_metrics({f"loss/{name}": loss for name, loss in last.items()})
            self.log()

    def _end_step(self) -> None:
        self._rounds.end()
        self._ended.append(self.losses.take())
