"""The private corners of torch that the collectors rely on, kept in one place."""

import functools
import importlib
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from traceback import walk_stack
from typing import Any, TypeVar, cast

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.hooks import RemovableHandle

from gradlens_otel.interrupts import pass_on_interrupt

F = TypeVar("F", bound=Callable[..., Any])
without_dispatch_modes = _disable_current_modes

_C: Any = torch._C

# -1 outside a backward pass.
current_backward: Callable[[], int] = getattr(_C, "_current_graph_task_id", lambda: -1)


# The autograd node that is running, if any.
current_node: Callable[[], Any] = getattr(_C, "_current_autograd_node", lambda: NotImplemented)

# Whether there is a process group, even of one rank.
has_peers: Callable[[], bool] = getattr(torch.distributed, "is_initialized", bool)

world_size: Callable[..., int] = getattr(torch.distributed, "get_world_size", lambda: 1)


def ranks_of(group: Any) -> tuple[int, ...]:
    """The members of a process group, or of the whole job for None."""
    ranks = range(world_size()) if group is None else torch.distributed.get_process_group_ranks(group)
    return tuple(sorted(ranks))


# How many dispatch modes this thread is under. Most tracing is one, so this is a cheap first question.
dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack

_TRACING_MODES = tuple(_C._TorchDispatchModeKey.__members__.values())  # fake, proxy and functional


# Runs a function at the end of the backward pass in progress.
queue_callback: Any = getattr(torch.autograd.Variable._execution_engine, "queue_callback", None)


def can_follow_backward() -> bool:
    """Whether this torch has the calls above. Runs no backward, which would start the engine's threads."""
    try:
        has_tasks = isinstance(_C._current_graph_task_id(), int)
        return has_tasks and current_node() is not NotImplemented and callable(queue_callback)
    except Exception as error:
        pass_on_interrupt(error)
        return False


def on_autograd_thread() -> bool:
    """Whether this is a thread of torch's own, on which a device's backward pass runs."""
    python: Any = threading
    thread = python._active.get(threading.get_ident())
    return current_backward() != -1 and (thread is None or isinstance(thread, python._DummyThread))


def hook_after_accumulation(parameter: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> Any:
    """As torch's own method, which refuses a frozen parameter. Thawing one for a moment would show elsewhere."""
    if parameter._post_accumulate_grad_hooks is None:
        parameter._post_accumulate_grad_hooks = OrderedDict()
    hooks: Any = parameter._post_accumulate_grad_hooks
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def no_compile(function: F) -> F:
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
    """As `no_compile`, but code that is being compiled may inline it, and so needs no graph break."""
    if no_compile(function) is function:
        del function._torchdynamo_disable  # type: ignore[attr-defined]
    else:  # an older torch, whose wrapper cannot be inlined
        _C._dynamo.eval_frame.skip_code(function.__code__)
    return function


def not_compiled_itself(function: Callable[..., Any]) -> None:
    """For a wrapper: what it calls is compiled, or is not, just as without it."""
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "_FrameExecStrategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        frames.skip_code(function.__code__)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]


def may_break_graph() -> bool:
    """For code that is being compiled: false where a graph break is an error, as under `fullgraph`."""
    tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    return not (tracer.one_graph or getattr(tracer, "error_on_graph_break", False))


# Dynamo calls it and does not trace it. The decorator for that would import the compiler.
may_break_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


@contextmanager
def compiler_idle() -> Iterator[bool]:
    """Gives True if no thread is compiling, and then none starts to before the block ends. It does not wait."""
    lock = getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)
    if lock is None or lock._is_owned():
        yield lock is None
        return
    try:
        yield lock.acquire(blocking=False)
    finally:
        try:
            _release(lock)
        finally:  # an interrupt may have cut that short, and no other thread could ever compile again
            _release(lock)


def _release(lock: Any) -> None:
    if lock._is_owned():
        lock.release()


def is_first_compilation() -> bool:
    """Whether this thread is compiling a function, and for the first time."""
    return getattr(torch._guards.CompileContext.current_compile_id(), "frame_compile_id", None) == 0


def is_exporting() -> bool:
    """On any thread."""
    return getattr(torch.compiler, "_is_exporting_flag", False)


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


@contextmanager
def without_fast_path() -> Iterator[None]:
    """The Transformer's fused path calls none of its modules, and drops padding."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def allows_tf32(flags: Any) -> bool:
    """Of a part of `torch.backends`."""
    return bool(flags.fp32_precision == "tf32" if hasattr(flags, "fp32_precision") else flags.allow_tf32)


def is_transformed() -> bool:
    """Whether this thread's tensors are being traced, faked or mapped over, and so are not training's own."""
    if _C._get_tracing_state() is not None or _C._are_functorch_transforms_active():
        return True
    if dispatch_modes() and any(_C._get_dispatch_mode(mode) is not None for mode in _TRACING_MODES):
        return True
    if _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch):
        return True
    fx = sys.modules.get("torch.fx._symbolic_trace")
    return getattr(fx, "_is_fx_tracing_flag", False) and any(  # the flag does not say on which thread
        frame.f_globals is vars(fx) for frame, _ in walk_stack(sys._getframe(1))
    )


def is_inferring_shapes() -> bool:
    """Whether a pipeline is running a stage on made-up inputs, as it does before its first step."""
    stage = sys.modules.get("torch.distributed.pipelining.stage")
    return stage is not None and any(
        frame.f_globals is vars(stage) and "inference" in frame.f_code.co_name
        for frame, _ in walk_stack(sys._getframe(1))
    )


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured: a copy to the host would become part of it."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def no_grad_no_modes(function: F) -> F:
    """The function's operations reach neither autograd nor the user's dispatch modes.

    Selective checkpointing replays operations by their order, so an extra one would change the gradients.
    Tensor subclasses keep their own dispatch: some have no memory, and reading one without it would crash.
    It is no context manager, since an interrupt can come as `__exit__` begins, and would leave gradients off.
    For the same reason the switch goes past function modes, which are Python code.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        grad, past_modes = _C.is_grad_enabled(), _C.DisableTorchFunction()
        try:
            with past_modes:
                _C._set_grad_enabled(False)
            if not dispatch_modes():
                return function(*arguments, **named)
            with _disable_current_modes():
                return function(*arguments, **named)
        finally:
            with past_modes:
                _C._set_grad_enabled(grad)

    return cast(F, call)


def next_node_number() -> int:
    """The sequence number that autograd's next node will get."""
    return int(_C._autograd._get_sequence_nr())


def uses_compiled_autograd() -> bool:
    config, module = map(sys.modules.get, ("torch._dynamo.config", "torch._dynamo.compiled_autograd"))
    configured = getattr(config, "compiled_autograd", False)
    return bool(configured or getattr(module, "compiled_autograd_enabled", False))


def compiler_has_run() -> bool:
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and frames.FRAME_COUNTER > 0
