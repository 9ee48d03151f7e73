"""Wraps a framework's methods where it offers no callback, and puts them back."""

import functools
from collections.abc import Callable
from typing import Any

from gradlens_otel.collectors.internals import untraced

_ABSENT = object()


class _OnInstance:
    """Copied or pickled with its owner, it becomes the original method."""

    def __init__(self, wrapper: Callable[..., Any], original: Any) -> None:
        self._wrapper = wrapper
        self.__wrapped__ = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> Any:
        return self.__wrapped__.__reduce__()


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def method(self, instance: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Have one object's method call `wrapper(original, *args, **kwargs)`, if it has that method."""
        if hasattr(instance, name):
            self._set(instance, name, _OnInstance(wrapper, getattr(instance, name)))

    def function(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """The same for a function of a module or class."""
        original = getattr(owner, name)

        @functools.wraps(original)
        @untraced
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self._set(owner, name, call)

    def undo(self) -> None:
        """A patch that somebody has wrapped in turn stays, so each wrapper must cope with being called later."""
        while self._made:
            owner, name, before, ours = self._made.pop()
            if vars(owner).get(name) is ours:
                if before is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, before)

    def _set(self, owner: Any, name: str, value: Any) -> None:
        self._made.append((owner, name, vars(owner).get(name, _ABSENT), value))
        setattr(owner, name, value)
