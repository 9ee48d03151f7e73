"""Looks at how the loop is set up: which kind of training it is, and whether it can learn at all."""

# Python swallows an interrupt that comes while it closes an unfinished generator, so any() gets lists.
# ruff: noqa: C419

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain

from torch import Tensor, nn
from torch.optim import Optimizer

from gradlens_otel.collectors.gradients.reading import AppliedGradient
from gradlens_otel.guard import Guard
from gradlens_otel.loop.events import Subscriber
from gradlens_otel.loop.tracker import StepTracker
from gradlens_otel.records import LoopEvidence, Setup
from gradlens_otel.torch_access.heap import instances
from gradlens_otel.torch_access.hooks.global_hooks import BEFORE_OPTIMIZER_STEP
from gradlens_otel.torch_access.hooks.internals import no_compile
from gradlens_otel.torch_access.loss_graph import form_of, reaches
from gradlens_otel.torch_access.model.layout import Layout, is_a
from gradlens_otel.torch_access.stacks import location_in, stack_of

LOOKS = 12  # steps with an update, at the start and whenever the model is found in eval()
_MOST_STEPS = 1000  # in which no optimizer steps, as when the loop applies gradients by hand
_REST = 100  # steps between two later looks
_RL_LIBRARIES = {"gymnasium": "Env", "gym": "Env", "gymnasium.vector": "VectorEnv", "torchrl.envs": "EnvBase"}
_RL_LIBRARIES |= {"pettingzoo": "ParallelEnv", "dm_env": "Environment"}


class SetupInspector(Subscriber):
    """It hears of each optimizer's step for a dozen steps: at the start, and when the model is found in eval().

    It wants `inspect` called at `log()` while it is `busy`, and while `module`, which is trained, is in eval mode.
    """

    def __init__(self, tracker: StepTracker, guard: Guard) -> None:
        self.guard = guard
        self.busy = self.listening = False
        self.evidence = LoopEvidence()
        self.module: Callable[[], nn.Module | None] = lambda: None
        self._hook, self._given = tracker.hook, tracker.optimizers.given
        self._layout: Layout | None = None
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._modes: tuple[bool, bool, str | None] | None = None  # at this step's updates
        self._layers: tuple[frozenset[str], frozenset[str]] = (frozenset(), frozenset())
        self._settings: dict[str, str] = {}
        self._half: dict[str, str] = {}
        self._looks = self._steps = self._rest = 0
        self._reading: int | None = None
        self._several_passes = False
        self._stateless: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # before their first step
        self._new_optimizer = False

    def attach(self) -> None:
        if self._layout is None:
            BEFORE_OPTIMIZER_STEP.add(self._before_first_update)
        self.busy, self.listening, self._looks, self._steps = True, True, 0, 0

    def detach(self) -> None:
        self.busy = self.listening = False
        BEFORE_OPTIMIZER_STEP.remove(self._before_first_update)

    def release(self) -> None:
        self.module, self._layout = lambda: None, None

    @property
    def in_eval(self) -> bool:
        return (module := self.module()) is not None and not module.training

    def inspect(self, layout: Layout, loss: object, parts: Sequence[AppliedGradient]) -> Setup | None:
        if self._layout is None:
            BEFORE_OPTIMIZER_STEP.remove(self._before_first_update)
        self._layout = layout
        if not self.listening:
            self._rest -= 1
            if self._rest < 0 or (self.module() is not None and not self.in_eval):
                self.attach()
            return None
        self._steps += 1
        losses = list(loss.values()) if isinstance(loss, Mapping) else [loss]
        if self._steps <= 3:
            self._see_losses(losses)
        if parts:
            last, self._reading = self._reading, parts[-1].reading.number
            self._several_passes |= last is not None and self._reading - last > 1
        modes, self._modes = self._modes, None
        self._looks += modes is not None
        if self._looks in (1, 2, LOOKS) and modes is not None:
            self._layers, self._settings = self._unheld(layout), self._settings or self._read_settings(layout)
            self._half = _half_precision(layout)
            self._gather_evidence(layout, losses, parts)
        if (
            (self._looks >= LOOKS and not (modes and modes[0]))
            or self._looks >= 2 * LOOKS
            or self._steps >= _MOST_STEPS
        ):
            self.detach()
            self._rest = _REST if self.in_eval else 0
            self.busy = bool(modes and modes[0])  # to see the mistake end
        if modes is None:
            return None
        in_eval, trainable, location = modes
        setup = Setup(len(self._optimizers), trainable, in_eval, *self._layers, location, self._settings)
        return setup._replace(half_precision=self._half, new_optimizer=self._new_optimizer)

    def losses_arrived(self, losses: Sequence[Tensor]) -> None:
        """An integration logs the losses without their graphs."""
        if self.listening and self._steps <= 3:
            self.guard(self._see_losses, losses)

    def after_update(self, optimizer: Optimizer, trained: object) -> None:
        ours = isinstance(optimizer, Optimizer) and (self._given is None or optimizer in self._given)
        if self.listening and ours and threading.get_ident() == self._hook.thread:
            self.guard(self._note, optimizer, trained is not None)

    @no_compile
    def _before_first_update(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer not in self._optimizers and not vars(optimizer).get("state", True):
            self._stateless.add(optimizer)

    def _see_losses(self, losses: Sequence[object]) -> None:
        self.evidence = self.evidence._replace(losses=self.evidence.losses | {form_of(losses)})

    def _note(self, optimizer: Optimizer, of_model: bool) -> None:
        if of_model and optimizer in self._stateless and optimizer not in self._optimizers:
            kept = next(iter(optimizer.state.values()), None)
            self._new_optimizer |= isinstance(kept, dict) and any([one is not None for one in kept.values()])
        self._optimizers.add(optimizer)
        if (layout := self._layout) is None:
            return
        trained = {id(one) for one in layout.originals(_parameters(optimizer)) if one.requires_grad}
        modules = [module for _, module in layout.modules.values()]
        owners = [one for one in modules if not trained.isdisjoint(map(id, one._parameters.values()))]
        in_eval = False
        if owners:
            self.module = weakref.ref(owners[0])
            in_eval = not any([one.training for one in owners]) and any(map(_minds_mode, modules))
        before = self._modes or (False, False, None)
        location = location_in(stack_of(self._hook.thread)) if in_eval or before[2] is None else before[2]
        self._modes = (in_eval or before[0], bool(trained) or before[1], location)

    def _gather_evidence(
        self, layout: Layout, losses: Sequence[object], parts: Sequence[AppliedGradient]
    ) -> None:
        known = self.evidence
        if known.losses & {"policy", "values"} or ("labels" in known.losses and len(self._optimizers) < 2):
            return  # which spares a classifier the search of the heap
        self.evidence = known._replace(
            environment=known.environment or _has_environment(),
            optimizers_alternate=known.optimizers_alternate or self._alternate(layout, losses, parts),
        )

    def _alternate(self, layout: Layout, losses: Sequence[object], parts: Sequence[AppliedGradient]) -> bool:
        held = [set(map(id, layout.originals(_parameters(optimizer)))) for optimizer in self._optimizers]
        others = set().union(*(ids for ids in held if ids.isdisjoint(layout.positions)))
        ours = sum(not ids.isdisjoint(layout.positions) for ids in held)
        # Two optimizers that share one backward pass, as Muon and AdamW do, serve one loss.
        if ours > 1 and (self._several_passes or len({id(part.reading) for part in parts}) > 1):
            return True
        unseen = not any([getattr(loss, "grad_fn", None) for loss in losses])  # so be cautious
        entangled = others and (unseen or self._several_passes or reaches(losses, others))
        return bool(ours and entangled) and "labels" not in self.evidence.losses

    def _read_settings(self, layout: Layout) -> dict[str, str]:
        """The learning rate follows a schedule, and is stored with the steps."""
        ours = [
            one
            for one in self._optimizers
            if any([id(held) in layout.positions for held in _parameters(one)])
        ]
        found: dict[str, set[str]] = {"optimizer": {type(one).__name__ for one in ours}}
        for name, value in chain.from_iterable(group.items() for one in ours for group in one.param_groups):
            numbers = value if isinstance(value, tuple) else (value,)
            if name != "lr" and len(found) < 30 and all([isinstance(one, int | float) for one in numbers]):
                found.setdefault(str(name)[:60], set()).add(str(value))
        found["dtype"] = {str(one.dtype).removeprefix("torch.") for one in layout.parameters}
        return {name: ", ".join(sorted(values))[:100] for name, values in found.items()}

    def _unheld(self, layout: Layout) -> tuple[frozenset[str], frozenset[str]]:
        names = layout.names
        held = {id(one) for optimizer in self._optimizers for one in layout.originals(_parameters(optimizer))}
        places = [i for i, one in enumerate(layout.parameters) if one.requires_grad and id(one) not in held]
        if places:  # an optimizer may step seldom, or not yet
            held |= {
                id(one) for optimizer in self._given or instances(Optimizer) for one in _parameters(optimizer)
            }
            places = [place for place in places if id(layout.parameters[place]) not in held]
        if not places:
            return frozenset(), frozenset()
        copies = tuple(f"{path}." for path in _copies(layout, held))
        layers = frozenset(names.layers[names.owners[place]] for place in places)
        return layers, frozenset(layer for layer in layers if f"{layer}.".startswith(copies))


def _half_precision(layout: Layout) -> dict[str, str]:
    return {
        layout.names.layers[owner]: str(one.dtype).removeprefix("torch.")
        for owner, one in zip(layout.names.owners, layout.parameters, strict=True)
        if one.requires_grad and one.dtype.itemsize <= 2
    }


def _has_environment() -> bool:
    kinds = [getattr(sys.modules.get(name), kind, None) for name, kind in _RL_LIBRARIES.items()]
    return any([isinstance(kind, type) and instances(kind) for kind in kinds])


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [one for group in vars(optimizer).get("param_groups", ()) for one in group["params"]]


def _minds_mode(module: nn.Module) -> bool:
    """A frozen BatchNorm is in eval mode on purpose."""
    if module.training:
        return False
    if is_a(module, "_BatchNorm"):
        return any([one.requires_grad for one in module.parameters()]) and bool(module.track_running_stats)
    return is_a(module, "_DropoutNd") and bool(module.p)


def _copies(layout: Layout, held: set[int]) -> Iterator[str]:
    """Networks in no optimizer that are built like one that is. Numbered blocks are alike, and are no copies."""
    shapes: dict[bool, dict[str, object]] = {True: {}, False: {}}
    for path, module in layout.modules.values():
        if path.count(".") < 3 and not path.rpartition(".")[2].isdigit():
            named = list(module.named_parameters())
            is_held = {id(one) in held for _, one in named}
            plain = any([word in path.lower() for word in ("target", "ema", "teacher", "momentum")])
            if is_held == {False} and plain:
                yield path
            elif len(is_held) == 1 and any(["." in name for name, _ in named]):
                shapes[is_held.pop()][path] = [(name, one.shape) for name, one in named]
    yield from (path for path, shape in shapes[False].items() if shape in shapes[True].values())
