"""Wraps the libraries' saving, loading and renaming for as long as anyone listens."""

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, Protocol

from wrapt import register_post_import_hook

from gradlens_otel.interrupts import pass_on_interrupt
from gradlens_otel.saving.libraries import LOADERS, RENAMERS, SAVERS, Arguments, Save, path_in
from gradlens_otel.torch_access.hooks.global_hooks import lock
from gradlens_otel.torch_access.hooks.patches import Patches
from gradlens_otel.torch_access.stacks import is_library

Call = Callable[..., Any]


class SaveListener(Protocol):
    def saving(self, save: Save, call: Callable[[], Any]) -> Any:
        """Makes the call, and gives its result."""

    def renamed(self, old: str, new: str) -> None:
        """On any thread."""


class _Thread(threading.local):
    saving = False


loaded: dict[str, None] = {}  # absolute paths, oldest first

_MOST_LOADED = 10_000  # a dataset may be read by torch.load too
_signature = functools.cache(inspect.signature)

_listeners: tuple[SaveListener | None, ...] = ()
_patches, _thread = Patches(), _Thread()
_wrapped: set[str] = set()


def listen(listener: SaveListener | None) -> None:
    """With None, only `loaded` is kept."""
    global _listeners
    with lock:
        _listeners += (listener,)
    _wrap_imported()
    _follow_imports()


def stop_listening(listener: SaveListener) -> None:
    global _listeners
    with lock:
        _listeners = tuple(one for one in _listeners if one is not listener)
        loaded.clear()  # they say nothing of the next training
        if not _listeners:
            _patches.undo()
            _wrapped.clear()


def _save(describe: Callable[[Arguments], Save], original: Call, /, *args: Any, **kwargs: Any) -> Any:
    if _thread.saving or (save := _described(describe, original, args, kwargs)) is None:
        return original(*args, **kwargs)
    call: Any = functools.partial(original, *args, **kwargs)
    for listener in filter(None, _listeners):
        call = functools.partial(listener.saving, save, call)
    try:
        _thread.saving = True
        return call()
    finally:
        _thread.saving = False


def _load(describe: Callable[[Arguments], object], original: Call, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if _listeners and (path := path_in(_described(describe, original, args, kwargs))) is not None:
        with suppress(OSError, KeyError, RuntimeError):  # the latter two, if other threads load too
            loaded[os.path.abspath(path)] = None
            if len(loaded) > _MOST_LOADED:
                del loaded[next(iter(loaded))]
    return result


def _rename(original: Call, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(src, dst, *args, **kwargs)
    if (old := path_in(src)) and (new := path_in(result or dst)):  # a move into a folder gives the new path
        for listener in filter(None, _listeners):
            listener.renamed(old, new)
    return result


def _described(describe: Callable[[Arguments], Any], original: Call, args: Any, kwargs: Any) -> Any:
    """None for a call that is wrong, or of a release of the library with other names."""
    try:
        call = _signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        return describe(call.arguments)
    except Exception as error:
        pass_on_interrupt(error)
        return None


_WRAPPERS: dict[str, Call] = {
    **{name: functools.partial(_save, describe) for name, describe in SAVERS.items()},
    **{name: functools.partial(_load, describe) for name, describe in LOADERS.items()},
    **dict.fromkeys(RENAMERS, _rename),
}


@functools.cache
def _follow_imports() -> None:
    for module in {target.partition(":")[0] for target in _WRAPPERS} - sys.modules.keys():
        register_post_import_hook(lambda _: _wrap_imported(), module)


def _wrap_imported() -> None:
    """A program's own `from torch import save` has bound the function under a name that needs wrapping too."""
    with lock:
        functions: dict[int, Call] = {}
        for target in _WRAPPERS.keys() - _wrapped if _listeners else ():
            module, _, path = target.partition(":")
            kind, _, name = path.rpartition(".")
            owner = sys.modules.get(module)
            owner = vars(owner).get(kind) if owner and kind else owner
            if owner is not None and name in vars(owner):
                _wrapped.add(target)
                functions[id(vars(owner)[name])] = _WRAPPERS[target]
                _patches.function(owner, name, _WRAPPERS[target])
        for own in filter(_is_the_programs, list(sys.modules.values())) if functions else ():
            for name, value in list(vars(own).items()):
                if id(value) in functions:
                    _patches.function(own, name, functions[id(value)])


def _is_the_programs(module: object) -> bool:
    if type(module) is not ModuleType:  # a lazy one would load
        return False
    file = vars(module).get("__file__")
    return not is_library(file) if isinstance(file, str) else vars(module).get("__name__") == "__main__"
