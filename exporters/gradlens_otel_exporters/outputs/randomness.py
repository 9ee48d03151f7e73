"""Libraries draw their retries' jitter from Python's global generator, which belongs to the training run."""

import contextlib
import random
import sys
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

_LIBRARIES = ("databricks.", "mlflow.", "opentelemetry.", "urllib3.", "wandb.")
_DRAWS = frozenset(random.__all__) & frozenset(dir(random.Random))


class _Diversion(threading.local):
    generator: random.Random | None = None


class _Random:
    """Stands in for the module `random`, and is that module to every thread that is not diverted."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_diversion.generator if _diversion.generator and name in _DRAWS else random, name)


_diversion, _stand_in = _Diversion(), _Random()
_modules_seen = 0


@contextlib.contextmanager
def own_random() -> Iterator[None]:
    """What those libraries draw for this block comes from the system. The user's calls of them draw as ever."""
    global _modules_seen
    if (loaded := len(sys.modules)) != _modules_seen:
        _place_stand_ins()
        _modules_seen = loaded
    before, _diversion.generator = _diversion.generator, random.SystemRandom()
    try:
        yield
    finally:
        _diversion.generator = before


def _place_stand_ins() -> None:
    for title, module in sys.modules.copy().items():
        names = getattr(module, "__dict__", {}) if title.startswith(_LIBRARIES) else {}
        if names.get("random") is random:
            names["random"] = _stand_in
        for name in (name for name in _DRAWS if names.get(name) is getattr(random, name)):
            names[name] = partial(_draw, name)


def _draw(name: str, /, *arguments: object, **keywords: object) -> Any:
    return getattr(_stand_in, name)(*arguments, **keywords)
