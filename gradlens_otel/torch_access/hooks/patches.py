"""Wraps a framework's methods where it offers no callback, and puts them back."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from gradlens_otel.torch_access.hooks.global_hooks import lock
from gradlens_otel.torch_access.hooks.internals import no_compile, not_compiled_itself

_functions: weakref.WeakSet[Any] = weakref.WeakSet()  # the patched ones, of all loops


class _Adapter:
    """Lets a wrapper take every call that its original takes, whatever the wrapper calls its parameters."""

    def __init__(self, wrapper: Callable[..., Any]) -> None:
        self._wrapper = wrapper
        self._fits: dict[tuple[object, ...], bool] = {}  # by the form of the call

    def __call__(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._takes(args, kwargs):
            return self._wrapper(original, *args, **kwargs)
        # Keywords become positions. A call that still does not fit goes unseen, or gets the original's own error.
        if (bound := _bound(original, args, kwargs)) is not None and self._takes(bound.args, bound.kwargs):
            return self._wrapper(original, *bound.args, **bound.kwargs)
        return original(*args, **kwargs)

    def _takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if (fits := self._fits.get(form := (len(args), *kwargs))) is None:
            fits = _bound(self._wrapper, (None, *args), kwargs) is not None
            if len(self._fits) < 100:
                self._fits[form] = fits
        return fits


def _bound(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments | None:
    try:
        return inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return None


class _OnInstance:
    """Copied or pickled with its owner, it becomes the original method."""

    def __init__(self, wrapper: Callable[..., Any], original: Any) -> None:
        self._adapter = _Adapter(wrapper)
        self.__wrapped__ = original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._adapter(self.__wrapped__, args, kwargs)

    def __reduce__(self) -> Any:
        return self.__wrapped__.__reduce__()


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, bool, Any]] = []

    def method(self, instance: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Have one object's method call `wrapper(original, *args, **kwargs)`, if it has that method."""
        if hasattr(instance, name):
            self._set(instance, name, _OnInstance(wrapper, getattr(instance, name)))

    def function(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """The same for a function of a module or class."""
        adapter = _Adapter(wrapper)

        @no_compile
        def call(*args: Any, **kwargs: Any) -> Any:
            return adapter(patch.__wrapped__, args, kwargs)

        patch = self.wrap(owner, name, call)

    def wrap(self, owner: Any, name: str, call: Callable[..., Any]) -> Any:
        """For what is called in every step: `call` itself takes the place, and calls its own `__wrapped__`."""
        if not hasattr(call, "_torchdynamo_disable"):
            not_compiled_itself(call)
        with lock:
            original = vars(owner).get(name)
            of_class = isinstance(original, classmethod)
            patch: Any = functools.update_wrapper(
                call, original.__func__ if of_class else getattr(owner, name)
            )
            if inspect.ismodule(owner):  # so that it can still be pickled, for a pool of processes
                patch.__module__, patch.__qualname__ = owner.__name__, name
            _functions.add(patch)
            self._set(owner, name, classmethod(patch) if of_class else patch)
        return patch

    def undo(self) -> None:
        """A patch that somebody has wrapped in turn stays, so each wrapper must cope with being called later."""
        with lock:
            while self._made:
                owner, name, inherited, ours = self._made.pop()
                above: Any = vars(owner).get(name)
                if above is ours and isinstance(ours, classmethod):
                    setattr(owner, name, classmethod(vars(ours.__func__)["__wrapped__"]))
                elif above is ours:
                    delattr(owner, name) if inherited else setattr(owner, name, ours.__wrapped__)
                # Loops on several threads end in any order, so another's patch may lie over this one.
                while above is not ours and above in _functions:
                    if above.__wrapped__ is ours:
                        above.__wrapped__ = ours.__wrapped__
                    above = above.__wrapped__

    def _set(self, owner: Any, name: str, value: Any) -> None:
        self._made.append((owner, name, name not in vars(owner), value))
        setattr(owner, name, value)
