"""What engines share that step by themselves: their gradients are final as that step begins."""

from collections.abc import Callable
from typing import Any

from gradlens_otel.loop.engines.base import Engine


class EngineUpdate:
    """Stands for an optimizer that holds the model's own parameters, and not flat or widened copies."""

    param_groups: list[dict[str, Any]]


class Stepping(Engine):
    patching, scales_loss, clippable = True, True, False
    _steps = 0

    def _follow(self, owners: list[type], method: str) -> None:
        """The patch is on the class, so that nothing of ours is saved or copied with the engine."""
        update, guard = EngineUpdate(), self._hooks.guard
        trained = [parameter for parameter in self._layout.parameters if parameter.requires_grad]

        def before(stepper: Any) -> bool:
            if not self._is_ours(stepper):
                return False
            if not self._steps:
                self._layout.note_copies()
            self._steps += 1
            self._ready([])
            # The step may move the schedule on, so the rates that it applies are those from before.
            update.param_groups = [{"lr": rate, "params": ()} for rate in self._rates()] or [{}]
            update.param_groups[0]["params"] = trained
            self._tracker.engine_steps(update)
            return True

        def step(original: Callable[..., Any], stepper: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.stepping or not guard(before, stepper):
                return original(stepper, *args, **kwargs)
            try:
                self.stepping = True
                result = original(stepper, *args, **kwargs)
            finally:
                self.stepping = False
            self._tracker.engine_stepped(update, bool(guard(self._was_applied, result)))
            return result

        for owner in owners:
            self.patches.function(owner, method, step)

    def _is_ours(self, stepper: Any) -> bool:
        """Whether it trains the watched model. If so, the other methods speak of it from now on."""
        raise NotImplementedError

    def _rates(self) -> list[Any]:
        raise NotImplementedError

    def _was_applied(self, result: Any) -> bool:
        raise NotImplementedError
