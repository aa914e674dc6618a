"""Value types. Files and arguments both arrive as text, and the key's type decides its meaning."""

import os
import re
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

_NOTHING = ("", "none", "null", "~")
_LARGEST_INTEGER = 2**63 - 1


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    @field_validator("*", mode="wrap")
    @classmethod
    def _in_any_case(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Every choice is in lower case, and `AdamW` means the same as `adamw`."""
        try:
            return validate(value)
        except ValidationError as error:
            if not any(fault["type"] == "literal_error" for fault in error.errors()):
                raise
        is_list = isinstance(value, list | tuple)
        return validate([str(item).lower() for item in value] if is_list else str(value).lower())


def _is_nothing(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _NOTHING)


def _number(value: Any) -> Decimal:
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        raise ValueError("it should be a number") from None
    if not number.is_finite():
        raise ValueError("it should be a finite number")
    return number


def _whole_number(value: Any) -> int:
    number = _number(value)
    if number.copy_abs() > _LARGEST_INTEGER:
        raise ValueError("it is too large")
    if number != int(number):
        raise ValueError("it should be a whole number")
    return int(number)


def _text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if isinstance(value, int | float) else value


def _is_bracketed(text: str) -> bool:
    return text.strip()[:1] + text.strip()[-1:] in ("[]", "{}")


def _items(value: Any) -> Any:
    if _is_nothing(value):
        return ()
    if isinstance(value, str):
        if not _is_bracketed(value):
            return [item.strip() for item in value.split(",")]
        try:
            value = yaml.load(value, yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError):
            raise ValueError("it should be a list, written [a,b]") from None
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    return value


def _file_patterns(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = _items(value)
    if isinstance(value, list | tuple):
        return ";".join(str(_text(item)) for item in value)
    return value


class PhaseKeys(dict[str, Any]):
    """One phase's keys, with their values as text. It hashes, as the rest of a config does."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def _as_written(value: Any) -> str | tuple[str, ...]:
    return tuple(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _phases(value: Any) -> list[dict[str, Any]]:
    phases = _items(value)
    if not isinstance(phases, list | tuple) or not all(isinstance(p, Mapping) for p in phases):
        raise ValueError("it should be a list such as [{name: main, steps: 100}]")
    return [{str(key): _as_written(item) for key, item in phase.items()} for phase in phases]


def _interval(entry: str) -> str:
    name, _, steps = entry.partition("=")
    if not (name and steps and _whole_number(steps) > 0):
        raise ValueError("it should be a list such as [mmlu=5000], with steps above 0")
    return f"{name}={_whole_number(steps)}"


def _compiler_flags(text: str) -> str:
    if not all(re.fullmatch(r"--\w+=\S*", flag) for flag in text.split()):
        raise ValueError("it should be flags such as --name=value, with spaces between them")
    return text


def _positive_or_minus_one(value: float) -> float:
    if value <= 0 and value != -1:
        raise ValueError("it should be greater than 0, or -1")
    return value


# The marks below turn `None`, `null` and an empty value into each type's own way of saying "off".
OrNone = BeforeValidator(lambda value: None if _is_nothing(value) else value)
OrEmpty = BeforeValidator(lambda value: "" if _is_nothing(value) else value)
OrZero = BeforeValidator(lambda value: 0 if _is_nothing(value) or str(value) == "-1" else value)
OrUnset = BeforeValidator(
    lambda value: None if _is_nothing(value) or str(value) in ("0", "-1") else value
)
OrMinusOne = BeforeValidator(lambda value: -1 if _is_nothing(value) else value)

Integer = Annotated[int, BeforeValidator(_whole_number)]
Count = Annotated[Integer, Field(ge=0)]
Size = Annotated[Integer, Field(gt=0)]
SizeOrAuto = Annotated[Integer, AfterValidator(_positive_or_minus_one), OrMinusOne]
Seed = Annotated[Integer, Field(ge=0, lt=2**32)]

Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(lambda v: float(_number(v)))]
NonNegative = Annotated[Real, Field(ge=0)]
Positive = Annotated[Real, Field(gt=0)]
PositiveOrAuto = Annotated[Real, AfterValidator(_positive_or_minus_one), OrMinusOne]
Fraction = Annotated[Real, Field(ge=0, le=1)]
Decay = Annotated[Real, Field(ge=0, lt=1)]

Switch = Annotated[bool, OrZero]
OnUnlessOff = Annotated[bool, BeforeValidator(lambda value: _is_nothing(value) or value)]

Text = Annotated[str, BeforeValidator(_text)]
OptionalText = Annotated[Text, OrEmpty]
CompilerFlags = Annotated[OptionalText, AfterValidator(_compiler_flags)]
FilePatterns = Annotated[OptionalText, BeforeValidator(_file_patterns)]
AsList = BeforeValidator(_items)
TextList = Annotated[tuple[Text, ...], AsList]
Intervals = Annotated[tuple[Annotated[Text, AfterValidator(_interval)], ...], AsList]
FileList = Annotated[
    TextList, BeforeValidator(lambda v: v.replace(";", ",") if isinstance(v, str) else v)
]
Phases = Annotated[
    tuple[Annotated[dict[str, Any], AfterValidator(PhaseKeys)], ...], BeforeValidator(_phases)
]


def synonyms(**meanings: str) -> BeforeValidator:
    """Accept other spellings of a choice, and keep the one that the code knows."""
    return BeforeValidator(lambda value: meanings.get(str(value).lower(), value))
