"""What an engine is: the way in which a training library computes, holds and applies a model's gradients."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

from torch import Tensor

from gradlens_otel.guard import Guard
from gradlens_otel.loop.engines.pieces import LocalGradients, Replicas, Sharding, Unavailable
from gradlens_otel.torch_access.hooks.backward import BackwardHooks
from gradlens_otel.torch_access.hooks.internals import can_follow_backward, uses_compiled_autograd
from gradlens_otel.torch_access.hooks.patches import Patches
from gradlens_otel.torch_access.model.layout import Layout

UNKNOWN = Sharding(
    Unavailable(
        "unknown_reduction",
        "there are several ranks, and no known engine spans them and all parameters. If you reduce the "
        "gradients yourself, call read_gradients() after that",
    )
)
CHANGED = (AttributeError, LookupError, TypeError, ValueError)  # what another version's internals raise
gradient_of = attrgetter("grad")

Call = Callable[..., Any]
Tap = tuple[Any, str, Call]  # a class or module, or None if it is not imported; a function of it; the wrapper


class EngineEvents:
    """Takes an engine's events. An engine that is only asked about the model gets this one, which ignores them."""

    def gradients_ready(self, order: list[int]) -> None: ...

    def follow_backward(self, patches: Patches, owner: Any, name: str) -> None:
        """That function runs a backward pass without torch's own `backward`."""

    def engine_steps(self, update: Any) -> None: ...

    def engine_stepped(self, update: Any, applied: bool) -> None: ...


class UnchangedLoop(Protocol):
    """A loop that never calls the monitor, and so has to be shown its losses."""

    guard: Guard

    def is_followed(self) -> bool:
        """Whether the calling thread is one that trains."""

    def find_engine(self, output: object = None, model: Any = None) -> "Engine | None":
        """That of the run, which is first started if none has been."""

    def add_loss(self, loss: Tensor | None, value: Tensor | None) -> None:
        """A backward pass begins from `loss`, and `value` is what that counts toward the step."""

    def hiding_backward(self, function: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that shows its losses by itself, so that its calls of backward() do not count."""


class Engine:
    """One is made for each scan of the model. It must override `claims` and `gradients`."""

    name: str
    can_skip = False  # its updates are a torch optimizer's on `.grad`, so hiding that skips them
    clippable = True  # the parameters' `.grad` give the whole gradient's norm
    patching = False  # it hears from the library's own methods, and need not hear of backward
    stepping = False  # it is in a step of its own, so what torch's optimizers report is a part of that
    scales_loss = False  # it may, so `loss_scale` is worth asking
    shows_losses = False  # through its taps alone, so what reaches backward() does not count
    under_ddp = False  # whose reduction can be timed on a GPU
    pipelines = False  # it may, and then several forward passes come before a backward one
    # Where the library has the device wait for other ranks: a module, and a function or a method in it.
    waits_in: Sequence[tuple[str, str]] = ()

    def __init__(self, layout: Layout, hooks: BackwardHooks, tracker: EngineEvents) -> None:
        self._layout, self._hooks, self._tracker = layout, hooks, tracker
        guard: Call = hooks.guard
        self._ready: Callable[[list[int]], object] = partial(guard, tracker.gradients_ready)
        self.patches = Patches()

    @staticmethod
    def taps(loop: UnchangedLoop) -> Iterable[Tap]:
        """Where the library has a loss that it scales, or passes backward, by itself."""
        return ()

    @staticmethod
    def find_model(output: Tensor | None) -> Any:
        """What the library trains in this process, if no torch optimizer would show that."""
        return None

    @property
    def stepper(self) -> object:
        """What makes the updates, unless torch's optimizers do."""
        return None

    def claims(self) -> bool:
        raise NotImplementedError

    def attach(self) -> Unavailable | None:
        """Have the tracker told once gradients are reduced, and not yet clipped. As a rule, backward's end is that."""
        remedy = "Call read_gradients() after it"
        if not can_follow_backward():
            why = f"this torch does not show the end of backward(). {remedy}"
            return Unavailable("torch_version", why, True)
        if uses_compiled_autograd():
            return Unavailable("compiled_autograd", f"compiled autograd runs no callbacks. {remedy}", True)
        self._hooks.attach(self._layout.leaves, self._after_backward(), self.under_ddp)
        return None

    def detach(self) -> None:
        self._hooks.detach()
        self.patches.undo()

    def gradients(self, by_hand: bool) -> LocalGradients | Unavailable | None:
        """None if they are not complete yet. `by_hand` is the user's word that they have been reduced."""
        raise NotImplementedError

    def weights(self) -> Sequence[Tensor | None]:
        """This rank's piece of each parameter, as the last `gradients` describes the pieces."""
        return self._layout.parameters

    def replicas(self) -> Replicas | None:
        return None

    def loss_scale(self) -> tuple[Tensor | float, int] | None:
        """If the library scales the loss by itself: the factor, and the number of steps that it has tried."""
        return None

    def show_loss(self, loop: UnchangedLoop, output: object) -> None:
        """For a tap that sees every loss. From now on, those that reach backward() do not count."""
        self.shows_losses = True
        if isinstance(output, Tensor) and not output.ndim:  # as only a pipeline's last stage's is
            loop.add_loss(None, output)

    def _after_backward(self) -> Callable[[list[int]], object]:
        """What takes the order in which a pass reached the layout's leaves."""
        return self._ready

    def _changed(self, error: Exception) -> Unavailable:
        detail = f"{type(error).__name__}: {error}"
        return Unavailable("engine_version", f"this {self.name} keeps them in an unknown way ({detail})")
