"""Python imports this at start-up under `gradlens-otel run`. It waits for torch, and loads nothing until then."""

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


class _TorchFinder:
    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = self._followed(spec.loader.exec_module)  # type: ignore[method-assign, assignment]
        return spec

    def _followed(self, load: "Callable[[ModuleType], None]") -> "Callable[[ModuleType], None]":
        def load_and_begin(module: ModuleType) -> None:
            load(module)
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
            try:
                from gradlens_otel.integrations.launched import begin

                begin()
            except Exception as error:
                print(f"gradlens-otel: {sys.executable} goes unmonitored: {error}", file=sys.stderr)

        return load_and_begin


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


sys.meta_path.insert(0, _TorchFinder())
_run_the_one_that_this_hides()
