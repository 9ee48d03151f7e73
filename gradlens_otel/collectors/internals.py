"""The private corners of torch that the collectors rely on, kept in one place."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C

# -1 outside a backward pass.
current_backward: Callable[[], int] = getattr(_C, "_current_graph_task_id", lambda: -1)


# The autograd node that is running, if any.
current_node: Callable[[], Any] = getattr(_C, "_current_autograd_node", lambda: NotImplemented)

# Whether there is a process group, even of one rank.
has_peers: Callable[[], bool] = getattr(torch.distributed, "is_initialized", bool)


def queue_callback(callback: Callable[[], None]) -> None:
    """Run `callback` at the end of the backward pass in progress."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def can_follow_backward() -> bool:
    """Whether this torch has the calls above. Runs no backward, which would start the engine's threads."""
    try:
        return (
            isinstance(_C._current_graph_task_id(), int)
            and current_node() is not NotImplemented
            and callable(torch.autograd.Variable._execution_engine.queue_callback)
        )
    except Exception:
        return False


def untraced(function: F) -> F:
    """Keep torch.compile out of a function and all that it calls.

    `torch.compiler.disable` does the same, but imports the compiler and costs a microsecond a call.
    """
    frames = _C._dynamo.eval_frame
    try:
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return cast(F, torch.compiler.disable(function))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def never_compiled_alone(function: F) -> F:
    """As `untraced`, but code that is being compiled may inline it, and so needs no graph break."""
    if untraced(function) is function:
        del function._torchdynamo_disable  # type: ignore[attr-defined]
    else:  # an older torch, whose wrapper cannot be inlined
        _C._dynamo.eval_frame.skip_code(function.__code__)
    return function


@contextmanager
def eagerly() -> Iterator[None]:
    """Compiled code runs as written, and as compiled again afterwards."""
    with ExitStack() as stack:
        if hasattr(torch.compiler, "set_stance"):  # from torch 2.6 on
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        else:
            dynamo: Any = importlib.import_module("torch._dynamo")
            stack.enter_context(dynamo.config.patch(disable=True))
            # In torch 2.4, a call while the compiler is disabled would leave a function eager for good.
            if hasattr(frames := dynamo.eval_frame, "set_eval_frame"):
                stack.callback(setattr, frames, "set_eval_frame", frames.set_eval_frame)
                frames.set_eval_frame = lambda callback: None
        yield


def is_transformed() -> bool:
    """Whether tensors are being traced or mapped over, so that they hold no values to measure."""
    return _C._get_tracing_state() is not None or bool(_C._are_functorch_transforms_active())


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured: a copy to the host would become part of it."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


class unobserved:
    """A context in which our own operations reach neither autograd nor the user's dispatch modes.

    Selective checkpointing replays operations by their order, so an extra one would change the gradients.
    """

    __slots__ = ("_grad", "_modes")

    def __enter__(self) -> None:
        self._grad = torch.is_grad_enabled()
        _C._set_grad_enabled(False)
        self._modes = _C._DisableTorchDispatch() if _C._len_torch_dispatch_stack() else None
        if self._modes is not None:
            self._modes.__enter__()

    def __exit__(self, *error: object) -> None:
        if self._modes is not None:
            self._modes.__exit__(None, None, None)
        _C._set_grad_enabled(self._grad)
