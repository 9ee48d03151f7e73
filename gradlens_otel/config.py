"""Settings: from an argument, else GRADLENS_<NAME>, else the file in GRADLENS_CONFIG, else the default."""

import difflib
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, cast

from gradlens_otel import bounds
from gradlens_otel.bounds import PastLimit, clipped, shown
from gradlens_otel.catalog import Training
from gradlens_otel.guard import logger

PREFIX = "GRADLENS_"
_NO_SETTINGS = (PREFIX + "CONFIG", PREFIX + "RESUME_FROM")
_HINTS = {"name": "Did you mean 'run'?", "optimizers": "Pass them as a list: watch(model, optimizer=[...])."}


class SettingError(ValueError, TypeError):
    """A setting is unknown or has a wrong value. It is both kinds of error, as it covers both causes."""

    def __str__(self) -> str:
        return clipped(super().__str__(), 1500)


def _setting(default: Any, *, secret: bool = False, **limits: Any) -> Any:
    """The limits are arguments of pydantic's `Field`."""
    return field(default=default, repr=not secret, metadata=limits)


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
    gradients_every: int = _setting(1, ge=1)
    activations_every: int | None = _setting(None, ge=1)
    eager_activations: bool = False
    deep: str | None = None
    deep_every: int | None = _setting(None, ge=1)
    stall_after: float | None = _setting(None, gt=0)
    handle_sigterm: bool = True
    training: Training | None = None
    objective: str | None = None
    direction: Literal["minimize", "maximize"] | None = None
    protect: Literal["skip", "rollback"] | None = None
    protect_megabytes: int | None = _setting(None, ge=1)
    limits: dict[Any, Any] = field(default_factory=dict)
    detectors: dict[Any, Any] = field(default_factory=dict)
    signals: dict[str, bool] = field(default_factory=dict)
    flops_per_token: float | None = _setting(None, gt=0)
    flops_per_sample: float | None = _setting(None, gt=0)
    flops_per_step: float | None = _setting(None, gt=0)
    peak_flops: float | None = _setting(None, gt=0)
    precision: Literal["float32", "tf32", "float16", "bfloat16", "float8"] | None = None
    profile: dict[Any, Any] = field(default_factory=dict)
    webhook: str | None = _setting(None, secret=True)

    def __post_init__(self) -> None:
        if self.token and self.token_file:
            raise SettingError("token and token_file are both set. Give only one.")
        if self.protect and self.gradients_every > 1:
            raise SettingError("protect must see every gradient, so it cannot be used with gradients_every.")
        if self.tls_key and not self.tls_certificate:
            raise SettingError("tls_key is set, so tls_certificate is needed too.")


_NAMES = [setting.name for setting in fields(Settings)]
_NOTED = ["training", "objective", "direction", "limits", "detectors", "signals", "total_steps"]
_NOTED += ["stall_after", "precision", "protect", "gradients_every"]


def load_settings(arguments: Mapping[str, object], environ: Mapping[str, str] = os.environ) -> Settings:
    """Merge the three sources. An argument that is None counts as not given."""
    path = environ.get(PREFIX + "CONFIG", "")
    in_file = _checked(_read_file(path), path) if path else {}
    return Settings(**in_file | _from_environment(environ) | _checked(arguments, "watch()"))


def changed_settings(settings: Settings) -> dict[str, str]:
    """Those that bear on a run's figures or its verdict, and are not at their default. None is a path or a secret."""
    values = {name: getattr(settings, name) for name in _NOTED}
    return {
        name: clipped(str(one), 200)
        for name, one in values.items()
        if one and one != getattr(Settings, name, None)
    }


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


def _read_file(name: str) -> Mapping[str, object]:
    if (suffix := Path(name).suffix.lower()) not in (".toml", ".yaml", ".yml"):
        raise SettingError(f"{name}: {PREFIX}CONFIG must name a .toml, .yaml or .yml file.")
    try:
        parse = bounds.parse_toml if suffix == ".toml" else bounds.parse_yaml
        content = parse(text := bounds.read_text(Path(name)))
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


def _checked(given: Mapping[str, object], source: str, as_text: bool = False) -> dict[str, Any]:
    for name in given:
        try:
            bounds.check(name, bounds.MOST_CHARACTERS)
        except PastLimit as error:
            raise SettingError(f"{source}: a setting's name {error}.") from None
        if name in _HINTS:
            raise SettingError(f"{source}: there is no setting {name!r}. {_HINTS[name]}")
        known(name, _NAMES, f"{source}: there is no setting")
    if not (given := {name: value for name, value in given.items() if value is not None}):
        return {}
    from gradlens_otel.validation import checked_settings

    return checked_settings(given, source, as_text=as_text)


def _from_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for variable, text in environ.items():
        if not variable.startswith(PREFIX) or variable in _NO_SETTINGS or not text:
            continue
        if _from_kubernetes(variable, text):
            continue
        if (name := variable.removeprefix(PREFIX).lower()) in _NAMES:
            values |= _checked({name: text}, variable, as_text=True)
        else:
            hint = suggestion(variable, (PREFIX + one.upper() for one in _NAMES))
            logger.warning(
                "gradlens-otel: %s is not a setting, and is ignored. %s", clipped(variable, 200), hint
            )
    return values


def _from_kubernetes(variable: str, text: str) -> bool:
    """Kubernetes gives each pod such variables for every Service, and one may be called gradlens."""
    return "_SERVICE_" in variable or "_PORT_" in variable or text.startswith(("tcp://", "udp://", "sctp://"))
