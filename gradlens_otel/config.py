"""Settings: from an argument, else GRADLENS_<NAME>, else the file in GRADLENS_CONFIG, else the default."""

import difflib
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar, cast, get_args, get_origin

from gradlens_otel import bounds
from gradlens_otel.bounds import PastLimit, clipped, shown
from gradlens_otel.guard import logger
from gradlens_otel.paths import absolute

T = TypeVar("T")

PREFIX = "GRADLENS_"
_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a dict"}
_FOUND = "The optimizer is found by itself, and is not passed."
_HINTS = {"name": "Did you mean 'run'?", "optimizer": _FOUND, "optimizers": _FOUND}
# The most text in a setting. The run's name is on every series, and `deep` may list every layer.
_CHARACTERS = {"run": bounds.NAME_CHARACTERS, "host": bounds.NAME_CHARACTERS, "deep": bounds.MOST_BYTES}
_USUAL_CHARACTERS = 8192


class SettingError(ValueError, TypeError):
    """A setting is unknown or has a wrong value. It is both kinds of error, as it covers both causes."""

    def __str__(self) -> str:
        return clipped(super().__str__(), 1500)


def _setting(default: Any, *, secret: bool = False, **limits: Any) -> Any:
    return field(default=default, repr=not secret, metadata=limits)


@dataclass(frozen=True)
class Settings:
    """Every setting. docs/settings.md says what each means; None is "automatic" or "none"."""

    enabled: bool = True
    run: str | None = None
    serve: bool = True
    host: str = "127.0.0.1"
    port: int = _setting(19640, least=0, most=65535)
    token: str | None = _setting(None, secret=True)
    token_file: str | None = None
    tls_certificate: str | None = None
    tls_key: str | None = None
    file_sd: str | None = None
    textfile: str | None = None
    meter_provider: Any = _setting(None, method="get_meter")  # noqa: RUF009
    linger: float | None = _setting(None, least=0)
    store: bool = True
    directory: str = "gradlens-runs"
    store_megabytes: int = _setting(1000, least=1)
    total_steps: int | None = _setting(None, least=1)
    activations_every: int | None = _setting(None, least=1)
    deep: str | None = _setting(None, listed=True)
    deep_every: int | None = _setting(None, least=1)
    stall_after: float | None = _setting(None, above=0)
    handle_sigterm: bool = False
    detectors: dict[str, Any] = field(default_factory=dict)
    flops_per_token: float | None = _setting(None, above=0)
    flops_per_sample: float | None = _setting(None, above=0)
    flops_per_step: float | None = _setting(None, above=0)
    peak_flops: float | None = _setting(None, above=0)
    precision: str | None = _setting(None, choices=("float32", "tf32", "float16", "bfloat16", "float8"))
    profile: dict[str, Any] = field(default_factory=dict)
    webhook: str | None = _setting(None, secret=True, schemes=("http://", "https://"))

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
    values: dict[str, Any] = _checked(in_file or {}, path)
    values |= _from_environment(environ)
    values |= _checked(arguments, "watch()")
    if in_file is None and not values.keys() & {"token", "token_file"}:
        values["serve"] = False  # the file may have asked for a token
    return Settings(**values)


def suggestion(name: str, valid: Iterable[str]) -> str:
    """A sentence that points from an unknown name to the nearest valid one."""
    names = list(valid)
    # Comparing takes time by the square of the length, and so long a name is no slip of the hand.
    if len(name) <= 200 and (nearest := difflib.get_close_matches(name, names, n=1, cutoff=0.5)):
        return f"Did you mean {nearest[0]!r}?"
    return f"The valid names are {clipped(', '.join(names), 1000)}."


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
        content = (bounds.parse_toml if suffix == ".toml" else bounds.parse_yaml)(bounds.read_text(path))
    except PastLimit as error:
        raise SettingError(f"{name}: the file {error}.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SettingError(f"{name}: cannot read the settings: {cause}") from None
    if not isinstance(content, dict | None):
        raise SettingError(f"{name}: expected settings as names with values, not a {type(content).__name__}.")
    return content or {}


def _bounded(name: str, value: T, source: str) -> T:
    """Every value passes this before it is parsed, validated or shown."""
    try:
        bounds.check(value, _CHARACTERS.get(name, _USUAL_CHARACTERS))
        if name == "deep":  # matching a pattern can take time by the square of its length
            for text in value if isinstance(value, list | tuple | set) else [value]:
                for pattern in text.split(",") if isinstance(text, str) else ():
                    bounds.check(pattern, bounds.NAME_CHARACTERS)
    except PastLimit as error:
        raise SettingError(f"{source}: {name} {error}.") from None
    return value


def _checked(given: Mapping[str, object], source: str) -> dict[str, object]:
    values = {}
    for name, value in given.items():
        if _bounded("a setting's name", name, source) not in _FIELDS:
            hint = _HINTS.get(name) or suggestion(str(name), _FIELDS)
            raise SettingError(f"{source}: there is no setting {shown(name)}. {hint}")
        if value is not None:
            values[name] = _validate(_FIELDS[name], _bounded(name, value, source), source)
    return values


def _from_environment(environ: Mapping[str, str]) -> dict[str, object]:
    values: dict[str, object] = {}
    for variable, text in environ.items():
        if not variable.startswith(PREFIX) or variable == PREFIX + "CONFIG" or not text:
            continue
        if _from_kubernetes(variable, text):
            continue
        name = variable.removeprefix(PREFIX).lower()
        if name in _FIELDS:
            try:
                value = _parse(_type_of(_FIELDS[name]), _bounded(name, text, variable))
            except PastLimit as error:
                raise SettingError(f"{variable}: {name} {error}.") from None
            values[name] = _validate(_FIELDS[name], _bounded(name, value, variable), variable)
        else:
            hint = suggestion(variable, (PREFIX + known.upper() for known in _FIELDS))
            logger.warning(
                "gradlens-otel: %s is not a setting, and is ignored. %s", clipped(variable, 200), hint
            )
    return values


def _from_kubernetes(variable: str, text: str) -> bool:
    """Kubernetes gives each pod such variables for every Service, and one may be called gradlens."""
    return "_SERVICE_" in variable or "_PORT_" in variable or text.startswith(("tcp://", "udp://", "sctp://"))


def _type_of(setting: Field[Any]) -> type:
    kind = dict if get_origin(setting.type) is dict else (*get_args(setting.type), setting.type)[0]
    return cast(type, kind)


def _parse(kind: type, text: str) -> object:
    """The value that a variable's text stands for; else the text, for `_validate` to refuse."""
    try:
        if kind is bool:
            return _BOOLEANS[text.strip().lower()]
        return bounds.parse_yaml(text) if kind is dict else kind(text)
    except PastLimit:
        raise
    except (KeyError, TypeError, ValueError):
        return text


def _validate(setting: Field[Any], value: Any, source: str) -> object:
    kind, limits = _type_of(setting), setting.metadata

    def refusal(need: str) -> SettingError:
        given = f", not {shown(value)}" if setting.repr else ""
        return SettingError(f"{source}: {setting.name} must be {need}{given}.")

    if "method" in limits:
        if not callable(getattr(value, limits["method"], None)):
            raise refusal(f"an object with a {limits['method']}() method")
        return value
    if (
        "listed" in limits
        and isinstance(value, list | tuple | set)
        and all(isinstance(one, str) for one in value)
    ):
        value = ",".join(value)
    if kind is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if kind is float and isinstance(value, str):
        value = _parse(float, value) if "e" in value.lower() else value  # YAML takes 989e12 for text
    accepted = {float: (int, float), dict: Mapping}.get(kind, kind)
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):  # type: ignore[arg-type]
        raise refusal(_TYPE_NAMES[kind])
    if kind is float and not math.isfinite(value):
        raise refusal("finite")
    if kind is str and not value.strip():
        raise refusal("some text")
    if "least" in limits and value < limits["least"]:
        raise refusal(f"at least {limits['least']}")
    if "above" in limits and value <= limits["above"]:
        raise refusal(f"above {limits['above']}")
    if "most" in limits and value > limits["most"]:
        raise refusal(f"at most {limits['most']}")
    if "choices" in limits and value not in limits["choices"]:
        raise refusal(f"one of {', '.join(limits['choices'])}")
    if "schemes" in limits and not value.startswith(limits["schemes"]):
        raise refusal(f"an address that starts with {' or '.join(limits['schemes'])}")
    return kind(value)
