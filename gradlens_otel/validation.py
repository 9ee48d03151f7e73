"""The settings as pydantic's models. Pydantic is slow to import, so this is imported once a setting is given."""

import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

import pydantic
from pydantic import BaseModel, BeforeValidator, Field, create_model, field_validator, model_validator

from gradlens_otel import bounds
from gradlens_otel.bounds import PastLimit, shown
from gradlens_otel.catalog import METRICS
from gradlens_otel.config import SettingError, Settings, known

M = TypeVar("M", bound=BaseModel)
# What a value must be, by the type of pydantic's error or its first word.
_NEEDS = {
    "bool": "true or false",
    "int": "a whole number",
    "int_parsing_size": "a whole number of at most 18 digits",
    "float": "a number",
    "string": "text",
    "dict": "a dict",
    "model": "a table",
    "finite": "finite",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "less_than_equal": "at most {le:g}",
    "literal": "one of {expected}",
}
# The run's name is on every series, and `deep` may list every layer.
_CHARACTERS = {"run": bounds.NAME_CHARACTERS, "host": bounds.NAME_CHARACTERS, "deep": bounds.MOST_BYTES}
_MOST_LABELS = 16
_TAKEN_LABELS = {"run", "rank", "le", "job", "instance", "alertname", "pod", "container", "endpoint", "node"}
_MOST_STEPS = 10**18  # a window's length has to fit a machine word
_SETTINGS = {one.name: one for one in fields(Settings)}


def _as_number(value: object) -> object:
    """By way of text, as which YAML reads 1e-3, and as which true is no number."""
    with suppress(ValueError):
        return float(str(value))
    return str(value)


class _Model(BaseModel):
    """A validator's `ValueError` is the rest of a sentence that begins with the field's name."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False, defer_build=True)


class Limit(_Model):
    above: Annotated[float, BeforeValidator(_as_number)] = math.inf
    below: Annotated[float, BeforeValidator(_as_number)] = -math.inf
    severity: Literal["warning", "critical"] = "warning"

    @model_validator(mode="after")
    def _leaves_room(self) -> Self:
        if not self.model_fields_set & {"above", "below"}:
            raise ValueError("needs above or below")
        if self.below > self.above:
            raise ValueError(f"has every value either above {self.above:g} or below {self.below:g}")
        return self


class _SettingRules(_Model):
    @field_validator("deep", mode="before", check_fields=False)
    @staticmethod
    def _patterns(value: object) -> object:
        if isinstance(value, list | tuple | set) and all(isinstance(one, str) for one in value):
            value = ",".join(value)
        for pattern in value.split(",") if isinstance(value, str) else ():
            bounds.check(pattern, bounds.NAME_CHARACTERS)  # matching takes time by the square of its length
        return value

    @field_validator("trackers", mode="before", check_fields=False)
    @staticmethod
    def _trackers(value: object) -> object:
        names = value.replace(",", " ").strip("[] ").split() if isinstance(value, str) else value
        if not isinstance(names, list | tuple | set):
            return value
        names = [str(name).strip("\"'").lower() for name in names]
        for name in names:
            known(name, ("wandb", "mlflow", "tensorboard"), "cannot have", ValueError)
        return ",".join(names) or None

    @field_validator("labels", check_fields=False)
    @staticmethod
    def _labels(given: dict[object, object]) -> dict[str, str]:
        if len(given) > _MOST_LABELS:
            raise ValueError(f"may have {_MOST_LABELS} entries, since every series has them all")
        for name, value in given.items():
            if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w{0,62}", name, re.ASCII):
                raise ValueError(f"has {shown(name)}, which must be letters, digits and _, from a letter")
            if name in _TAKEN_LABELS or any(name in metric.labels for metric in METRICS):
                raise ValueError(f"has {name!r}, which is in use already. Choose another name")
            if not isinstance(value, str | int | float) or not 0 < len(str(value)) <= 200:
                raise ValueError(f"has {name!r}, which must be 1 to 200 characters, not {shown(value)}")
        return {str(name): str(value) for name, value in given.items()}

    @field_validator("meter_provider", check_fields=False)
    @staticmethod
    def _provider(value: object) -> object:
        if not callable(getattr(value, "get_meter", None)):
            raise ValueError(f"must be an object with a get_meter() method, not {shown(value)}")
        return value

    @field_validator("webhook", check_fields=False)
    @staticmethod
    def _address(value: str) -> str:
        if not value.startswith(("http://", "https://")):
            raise ValueError("must be an address that starts with http:// or https://")
        return value

    @field_validator("*", mode="wrap")
    @staticmethod
    def _usual_forms(value: Any, handler: Any, info: pydantic.ValidationInfo) -> object:
        """It is the last, so it runs around the others. The context is true for a variable's text."""
        setting = _SETTINGS[name := str(info.field_name)]
        kinds, most = (setting.type, *get_args(setting.type)), _CHARACTERS.get(name, bounds.MOST_CHARACTERS)
        bounds.check(value, most)
        if isinstance(value, os.PathLike | Mapping):
            value = dict(value) if isinstance(value, Mapping) else os.fspath(value)
        elif info.context and setting.default_factory is dict:
            value = _table(value, as_typed=name == "labels")
        elif info.context and str not in kinds:
            value = value.strip()
        elif isinstance(value, str) and float in kinds and "e" in value.lower():  # YAML's 989e12 is text
            value = _as_number(value)
        bounds.check(value := handler(value), most)
        if isinstance(value, str) and not value.strip():
            raise ValueError(f"must be some text, not {shown(value)}")
        return value


def _table(text: str, as_typed: bool) -> object:
    try:
        return bounds.parse_yaml(text, as_typed)
    except PastLimit:
        raise
    except ValueError:
        return text


@cache
def _settings_model() -> type[BaseModel]:
    declared: Any = {name: (one.type, Field(None, **one.metadata)) for name, one in _SETTINGS.items()}
    return create_model("Settings", __base__=_SettingRules, **declared)


@cache
def _thresholds_model(detector: type) -> type[BaseModel]:
    declared: Any = {}
    for one in fields(detector):
        most = 1 if one.name.endswith(("share", "opposition")) else _MOST_STEPS if one.type is int else None
        limits = Field(gt=int(one.name.endswith("factor")), le=most)
        declared[one.name] = (Annotated[one.type, limits, BeforeValidator(_as_number)], None)
    return create_model("Thresholds", __base__=_Model, **declared)


def checked_settings(given: Mapping[str, object], source: str, *, as_text: bool) -> dict[str, Any]:
    valid = _checked(_settings_model(), given, f"{source}: ", strict=not as_text, context=as_text)
    return {name: getattr(valid, name) for name in given}


def checked_thresholds(kind: str, detector: type, given: Mapping[str, object]) -> dict[str, Any]:
    return _checked(_thresholds_model(detector), given, f"detectors: {kind}.").model_dump(exclude_unset=True)


def checked_limit(name: object, given: object) -> Limit:
    return _checked(Limit, given, f"limits: {shown(name)} ")


def _checked(model: type[M], given: object, where: str, **how: Any) -> M:
    """Raises `SettingError` for the first value that is wrong."""
    for name in given if isinstance(given, Mapping) else ():
        known(name, model.model_fields, f"{where[:-1]} has no entry")
    try:
        return model.model_validate(given, **how)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
    name, kind, context = ".".join(map(str, problem["loc"])), problem["type"], problem.get("ctx", {})
    if (fault := context.get("error")) is None:
        need = _NEEDS.get(kind) or _NEEDS.get(kind.partition("_")[0], "valid")
        fault = "must be " + need.format_map(context).replace("' or '", ", ").replace("'", "")
        if name not in _SETTINGS or _SETTINGS[name].repr:  # no secret
            fault += f", not {shown(problem['input'])}"
    raise SettingError(f"{where}{name}".rstrip() + f" {fault}" + "." * (str(fault)[-1] not in ".?"))
