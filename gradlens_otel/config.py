"""Settings: from an argument, else GRADLENS_<NAME>, else the file in GRADLENS_CONFIG, else the default."""

import difflib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any, cast, get_args

from gradlens_otel import bounds
from gradlens_otel.bounds import PastLimit, clipped, shown
from gradlens_otel.catalog import METRICS, Training
from gradlens_otel.guard import logger
from gradlens_otel.paths import absolute

PREFIX = "GRADLENS_"
# What a value must be, by the type of pydantic's error.
_NEEDS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "string_type": "text",
    "dict": "a dict",
    "finite_number": "finite",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "less_than_equal": "at most {le:g}",
    "string_pattern_mismatch": "{description}",
}
_FOUND = "The optimizer is found by itself, and is not passed."
_HINTS = {"name": "Did you mean 'run'?", "optimizer": _FOUND, "optimizers": _FOUND}
# The most text in a setting. The run's name is on every series, and `deep` may list every layer.
_CHARACTERS = {"run": bounds.NAME_CHARACTERS, "host": bounds.NAME_CHARACTERS, "deep": bounds.MOST_BYTES}
_USUAL_CHARACTERS = 8192
_MOST_LABELS = 16
_TAKEN_LABELS = ("run", "rank", "le", "job", "instance", "alertname", "pod", "container", "endpoint", "node")


class SettingError(ValueError, TypeError):
    """A setting is unknown or has a wrong value. It is both kinds of error, as it covers both causes."""

    def __str__(self) -> str:
        return clipped(super().__str__(), 1500)


def _setting(default: Any, *, secret: bool = False, **limits: Any) -> Any:
    """The limits are arguments of pydantic's `Field`, which is slow to import."""
    return field(default=default, repr=not secret, metadata=limits)


def _choice(*values: str) -> Any:
    return _setting(None, pattern=f"^({'|'.join(values)})$", description=f"one of {', '.join(values)}")


@dataclass(frozen=True)
class Settings:
    """Every setting. docs/settings.md says what each means; None is "automatic" or "none"."""

    enabled: bool = True
    run: str | None = None
    labels: dict[Any, Any] = field(default_factory=dict)
    serve: bool = True
    host: str = "127.0.0.1"
    port: int = _setting(19640, ge=0, le=65535)
    token: str | None = _setting(None, secret=True)
    token_file: str | None = None
    tls_certificate: str | None = None
    tls_key: str | None = None
    file_sd: str | None = None
    textfile: str | None = None
    meter_provider: Any = None
    trackers: str | None = None
    linger: float | None = _setting(None, ge=0)
    store: bool = True
    directory: str = "gradlens-runs"
    store_megabytes: int = _setting(1000, ge=1)
    total_steps: int | None = _setting(None, ge=1)
    activations_every: int | None = _setting(None, ge=1)
    eager_activations: bool = False
    deep: str | None = None
    deep_every: int | None = _setting(None, ge=1)
    stall_after: float | None = _setting(None, gt=0)
    handle_sigterm: bool = True
    training: str | None = _choice(*get_args(Training))
    objective: str | None = None
    direction: str | None = _choice("minimize", "maximize")
    protect: str | None = _choice("skip", "rollback")
    protect_megabytes: int | None = _setting(None, ge=1)
    limits: dict[Any, Any] = field(default_factory=dict)
    detectors: dict[Any, Any] = field(default_factory=dict)
    flops_per_token: float | None = _setting(None, gt=0)
    flops_per_sample: float | None = _setting(None, gt=0)
    flops_per_step: float | None = _setting(None, gt=0)
    peak_flops: float | None = _setting(None, gt=0)
    precision: str | None = _choice("float32", "tf32", "float16", "bfloat16", "float8")
    profile: dict[Any, Any] = field(default_factory=dict)
    webhook: str | None = _setting(
        None, secret=True, pattern="^https?://", description="an address that starts with http:// or https://"
    )

    def __post_init__(self) -> None:
        if self.token and self.token_file:
            raise SettingError("token and token_file are both set. Give only one.")
        if self.tls_key and not self.tls_certificate:
            raise SettingError("tls_key is set, so tls_certificate is needed too.")


_FIELDS = {setting.name: setting for setting in fields(Settings)}


def load_settings(arguments: Mapping[str, object], environ: Mapping[str, str] = os.environ) -> Settings:
    """Merge the three sources. An argument that is None counts as not given."""
    path = environ.get(PREFIX + "CONFIG", "")
    in_file = _read_file(path) if path else {}
    values = _checked(in_file or {}, path) | _from_environment(environ) | _checked(arguments, "watch()")
    if in_file is None and not values.keys() & {"token", "token_file"}:
        values["serve"] = False  # the file may have asked for a token
    return Settings(**values)


def changed_settings(settings: Settings) -> dict[str, str]:
    """Those that bear on a run's figures or its verdict, and are not at their default. None is a path or a secret."""
    names = (
        "training",
        "objective",
        "direction",
        "limits",
        "detectors",
        "total_steps",
        "stall_after",
        "precision",
        "protect",
    )
    return {name: clipped(str(value), 200) for name in names if (value := getattr(settings, name))}


def suggestion(name: str, valid: Iterable[str]) -> str:
    """A sentence that points from an unknown name to the nearest valid one."""
    names = list(valid)
    # Comparing takes time by the square of the length, and so long a name is no slip of the hand.
    if len(name) <= 200 and (nearest := difflib.get_close_matches(name, names, n=1, cutoff=0.5)):
        return f"Did you mean {nearest[0]!r}?"
    return f"The valid names are {clipped(', '.join(names), 1000)}."


def known(name: object, valid: Collection[str], refusal: str, error: type[Exception] = SettingError) -> None:
    """Unless the name is valid, raises `refusal` with the name and a suggestion after it."""
    if name not in valid:
        raise error(f"{refusal} {shown(name)}. {suggestion(str(name), valid)}")


def validated(value: object, kind: Any, *, strict: bool = True, **limits: Any) -> Any:
    """The value as a `kind`. Raises a `ValueError` that says what it must be, and never quotes it."""
    from pydantic import ValidationError

    try:
        return _adapter(kind, **limits).validate_python(value, strict=strict)
    except ValidationError as error:
        problem = error.errors()[0]
    need = _NEEDS.get(problem["type"]) or _NEEDS.get(problem["type"].partition("_")[0])
    raise ValueError(need.format_map(limits) if need else problem["msg"].removeprefix("Input should be "))


@cache
def _adapter(kind: Any, **limits: Any) -> Any:
    from pydantic import ConfigDict, Field, TypeAdapter

    return TypeAdapter(Annotated[kind, Field(**limits)], config=ConfigDict(allow_inf_nan=False))


def _read_file(name: str) -> Mapping[str, object] | None:
    """None, with a warning, if the directory that the name starts from is gone."""
    if (suffix := Path(name).suffix.lower()) not in (".toml", ".yaml", ".yml"):
        raise SettingError(f"{name}: {PREFIX}CONFIG must name a .toml, .yaml or .yml file.")
    try:
        path = absolute(os.path.join(os.curdir, name))
    except OSError as error:
        message = "gradlens-otel: the settings in %s are left out, and nothing is served without a token: %s."
        logger.warning(message, clipped(name, 200), error.strerror)
        return None
    try:
        parse = bounds.parse_toml if suffix == ".toml" else bounds.parse_yaml
        content = parse(text := bounds.read_text(path))
        if isinstance(content, dict) and isinstance(content.get("labels"), dict):
            content["labels"] = cast(Any, parse(text, as_typed=True))["labels"]
    except PastLimit as error:
        raise SettingError(f"{name}: the file {error}.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SettingError(f"{name}: cannot read the settings: {cause}") from None
    if not isinstance(content, dict | None):
        raise SettingError(f"{name}: expected settings as names with values, not a {type(content).__name__}.")
    return content or {}


def _checked(given: Mapping[str, object], source: str) -> dict[str, Any]:
    for name in given:
        try:
            bounds.check(name, _USUAL_CHARACTERS)
        except PastLimit as error:
            raise SettingError(f"{source}: a setting's name {error}.") from None
        if name in _HINTS:
            raise SettingError(f"{source}: there is no setting {name!r}. {_HINTS[name]}")
        known(name, _FIELDS, f"{source}: there is no setting")
    return {name: _value(name, value, source) for name, value in given.items() if value is not None}


def _from_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    values = {}
    for variable, text in environ.items():
        if not variable.startswith(PREFIX) or variable == PREFIX + "CONFIG" or not text:
            continue
        if _from_kubernetes(variable, text):
            continue
        if (name := variable.removeprefix(PREFIX).lower()) in _FIELDS:
            values[name] = _value(name, text, variable, as_text=True)
        else:
            hint = suggestion(variable, (PREFIX + one.upper() for one in _FIELDS))
            logger.warning(
                "gradlens-otel: %s is not a setting, and is ignored. %s", clipped(variable, 200), hint
            )
    return values


def _from_kubernetes(variable: str, text: str) -> bool:
    """Kubernetes gives each pod such variables for every Service, and one may be called gradlens."""
    return "_SERVICE_" in variable or "_PORT_" in variable or text.startswith(("tcp://", "udp://", "sctp://"))


def _value(name: str, value: Any, source: str, as_text: bool = False) -> object:
    setting, most = _FIELDS[name], _CHARACTERS.get(name, _USUAL_CHARACTERS)
    kinds, table = (setting.type, *get_args(setting.type)), setting.default_factory is dict
    try:
        bounds.check(value, most)  # before anything is parsed, validated or shown
        if as_text and str not in kinds:
            value = _parsed(value, as_typed=name == "labels") if table else value.strip()
        elif str in kinds:
            value = (
                _deep(value) if name == "deep" else _trackers(value, source) if name == "trackers" else value
            )
            if value is None:
                return None
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            if isinstance(value, str) and not value.strip():
                raise ValueError("some text")
        if name == "labels" and isinstance(value, dict):
            return _labels(value, source)
        if name == "meter_provider" and not callable(getattr(value, "get_meter", None)):
            raise ValueError("an object with a get_meter() method")
        exponent = float in kinds and isinstance(value, str) and "e" in value.lower()  # YAML's 989e12 is text
        value = validated(value, setting.type, strict=not (as_text or table or exponent), **setting.metadata)
        if as_text:
            bounds.check(value, most)  # for a number's digits
    except SettingError:
        raise
    except PastLimit as error:
        raise SettingError(f"{source}: {name} {error}.") from None
    except ValueError as need:
        given = f", not {shown(value)}" if setting.repr else ""
        raise SettingError(f"{source}: {name} must be {need}{given}.") from None
    return value


def _labels(given: Mapping[object, object], source: str) -> dict[str, str]:
    taken = {*_TAKEN_LABELS, *(label for metric in METRICS for label in metric.labels)}
    if len(given) > _MOST_LABELS:
        raise SettingError(
            f"{source}: labels may have {_MOST_LABELS} entries, since every series has them all."
        )
    for name, value in given.items():
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w{0,62}", name, re.ASCII):
            raise SettingError(
                f"{source}: the label {shown(name)} must be letters, digits and _, from a letter."
            )
        if name in taken:
            raise SettingError(f"{source}: the label {name!r} is in use already. Choose another name.")
        if not isinstance(value, str | int | float) or not 0 < len(str(value)) <= 200:
            raise SettingError(
                f"{source}: the label {name!r} must be 1 to 200 characters, not {shown(value)}."
            )
    return {str(name): str(value) for name, value in given.items()}


def _deep(value: object) -> object:
    """Its patterns as one text."""
    if isinstance(value, list | tuple | set) and all(isinstance(one, str) for one in value):
        value = ",".join(value)
    for pattern in value.split(",") if isinstance(value, str) else ():
        bounds.check(pattern, bounds.NAME_CHARACTERS)  # matching can take time by the square of its length
    return value


def _trackers(value: object, source: str) -> object:
    """Their names as one text, or None for an empty list."""
    names = value.replace(",", " ").strip("[] ").split() if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set):
        return value
    names = [str(name).strip("\"'").lower() for name in names]
    for name in names:
        known(name, ("wandb", "mlflow", "tensorboard"), f"{source}: there is no tracker")
    return ",".join(names) or None


def _parsed(text: str, as_typed: bool) -> object:
    """The text itself if it is no YAML, for the validation to refuse."""
    try:
        bounds.check(table := bounds.parse_yaml(text, as_typed), _USUAL_CHARACTERS)
    except PastLimit:
        raise
    except ValueError:
        return text
    return table
