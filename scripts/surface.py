"""The public surface, one promise a line. A line of tests/public_surface.txt may be added, and never removed."""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import click
import yaml

from gradlens_otel.catalog import KINDS, METRICS
from gradlens_otel.cli import main
from gradlens_otel.config import Settings
from gradlens_otel.detectors.settings import DETECTORS
from gradlens_otel.diagnosis.explanation import Explanation
from gradlens_otel.inspection.audit import Units
from gradlens_otel.inspection.first_nan import Diagnosis
from gradlens_otel.records import Checkpoint, Failure, Verdict
from gradlens_otel.rules.__main__ import main as rules
from gradlens_otel.rules.alerts import alert_rules
from gradlens_otel.rules.options import RuleOptions
from gradlens_otel.runs import ByLayer
from gradlens_otel_exporters.http.routes import ROUTES

ROOT = Path(__file__).resolve().parent.parent
MODULES = (
    "",
    ".tools",
    ".profiler",
    *(f".integrations.{name}" for name in ("accelerate", "lightning", "ray", "transformers")),
)
RESULTS = (
    ByLayer,
    Checkpoint,
    Diagnosis,
    Explanation,
    Failure,
    Units,
    Verdict,
)  # which users get, and do not import
SET_ON_INSTANCES = ("Run.name", "Run.rank", "tools.Recorder.bytes", "tools.Recorder.dropped")
_NEVER_MADE_BY_USERS = ("Hooks", "Profile", "Run", "Table")
_PRIVATE = ("stamp", "lost")


def _parameters(name, function):
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        if one.name != "self":
            default = (
                ""
                if one.default is one.empty
                else f" = {getattr(one.default, '__name__', repr(one.default))}"
            )
            where = (
                one.kind.description if one.kind >= one.VAR_POSITIONAL else f"{one.kind.description} {place}"
            )
            yield f"{name}({one.name}{default}): {where}"


def _python(name, value):
    yield name
    if not inspect.isclass(value):
        yield from _parameters(name, value) if callable(value) else ()
        return
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        yield from (
            f"{name}.{field}" for field in value.__annotations__ if field not in _PRIVATE and field[0] != "_"
        )
    elif "__init__" in vars(value) and value.__name__ not in _NEVER_MADE_BY_USERS:
        yield from _parameters(name, value.__init__)
    for member, attribute in vars(value).items():
        if (
            member[0] != "_" and member not in _PRIVATE and "Callback" not in name
        ):  # whose methods are the framework's
            yield from (
                _python(f"{name}.{member}", attribute)
                if inspect.isfunction(attribute)
                else [f"{name}.{member}"]
            )


def _command(name, command):
    yield name
    for one in command.params:
        yield from (
            f"{name} {option}" for option in (*one.opts, *one.secondary_opts) if isinstance(one, click.Option)
        )


def _keys(prefix, values):
    for key, value in values.items():
        yield from (
            _keys(f"{prefix}{key}.", value) if isinstance(value, dict) and value else [f"{prefix}{key}"]
        )


def surface():
    lines = []
    for module in (import_module(f"gradlens_otel{suffix}") for suffix in MODULES):
        for name in module.__all__:
            lines += _python(f"python {module.__name__}.{name}", getattr(module, name))
    lines += (f"python gradlens_otel.{name}" for name in SET_ON_INSTANCES)
    for result in RESULTS:
        lines += _python(f"result {result.__name__}", result)
    lines += (f"setting {one.name}" for one in dataclasses.fields(Settings))
    lines += (
        f"threshold {kind}.{one.name}" for kind in DETECTORS for one in dataclasses.fields(DETECTORS[kind])
    )
    for name, command in (*main.commands.items(), ("python -m gradlens_otel.rules", rules)):
        lines += _command(f"command {name}", command)
    lines += (f"route {path}" for path in ("/", *ROUTES))
    lines += (f"metric {metric} {label}".strip() for metric in METRICS for label in ("", *metric.labels))
    lines += (f"incident {kind}" for kind in KINDS)
    lines += (f"alert {rule['alert']}" for rule in alert_rules(RuleOptions()))
    lines += _keys("value ", yaml.safe_load((ROOT / "deploy/helm/gradlens-otel/values.yaml").read_text()))
    return "".join(f"{line}\n" for line in sorted(set(lines)))


if __name__ == "__main__":
    print(surface(), end="")
