"""Seeding, and putting the generators back."""

import operator
import random
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, Self, TypeVar

import numpy as np
import torch

P = ParamSpec("P")
T = TypeVar("T")


class RandomState:
    """The state of Python's, NumPy's and torch's global generators. It starts no device."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._torch = torch.get_rng_state()
        started = [backend for backend in (torch.cuda, torch.xpu) if backend.is_initialized()]
        self._devices = [(backend, backend.get_rng_state_all()) for backend in started]
        self._mps = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        for backend, states in self._devices:
            backend.set_rng_state_all(states)
        if self._mps is not None:
            torch.mps.set_rng_state(self._mps)


class seed:
    """Seed Python, NumPy and torch. As a context or a decorator, it puts their states back afterwards.

    `deterministic` also makes cuDNN choose repeatable algorithms.
    """

    def __init__(self, value: int, *, deterministic: bool = False) -> None:
        self._value, self._deterministic = operator.index(value), deterministic
        if not 0 <= self._value < 2**64:
            raise ValueError(f"seed() needs a whole number from 0 to 2**64 - 1, not {value}.")
        self._before: list[tuple[RandomState, bool, bool]] = []
        self._entered = False
        self._apply()

    def __enter__(self) -> Self:
        if self._entered or not self._before:
            self._apply()
        self._entered = True
        return self

    def __exit__(self, *error: object) -> None:
        state, deterministic, benchmark = self._before.pop()
        state.restore()
        if self._deterministic:
            torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = deterministic, benchmark

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        if self._before and not self._entered:
            self.__exit__()  # defining a function must seed nothing

        @wraps(function)
        def seeded(*args: P.args, **kwargs: P.kwargs) -> T:
            with seed(self._value, deterministic=self._deterministic):
                return function(*args, **kwargs)

        return seeded

    def _apply(self) -> None:
        cudnn, value = torch.backends.cudnn, self._value
        self._before.append((RandomState(), cudnn.deterministic, cudnn.benchmark))
        random.seed(value)
        np.random.seed(value if value < 2**32 else divmod(value, 2**32))
        torch.manual_seed(value)
        if self._deterministic:
            cudnn.deterministic, cudnn.benchmark = True, False
