"""The kinds of value that a spec holds, and their limits."""

import re
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticKnownError

from harness.errors import InputError
from harness.spec.keys import choices, spelled, squeezed

MAX_SPEC_BYTES = 16 * 2**20
MAX_OPS = 200_000
MAX_LAYERS = 10_000
MAX_DEVICES = 2**20
MAX_MESHES = 1_000
MAX_SWEEP_POINTS = 100_000
MAX_AXES = 32
MAX_KEYS = 1_000  # in a table of known keys; each unknown one costs an error
MAX_BUDGET_S = 1_000_000

# Torch's own name for each dtype.
DTYPES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "fp64": "float64",
    **{name: name for name in ("int64", "int32", "int16", "int8", "uint8", "bool")},
}
_DTYPE_NAMES = {long: short for short, long in DTYPES.items()} | {
    "half": "fp16",
    "f16": "fp16",
    "f32": "fp32",
    "float": "fp32",
    "double": "fp64",
    "long": "int64",
    "int": "int32",
}
COUNT = r"([0-9]+\.?[0-9]*(?:[eE]\+?[0-9]+)?) ?([A-Za-z]*)"
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_POWERS |= {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}
_DURATION_PART = r"([0-9]+(?:\.[0-9]+)?)\s*([a-z]+)\s*"


def dtype_name(value: Any) -> Any:
    """Normalise a dtype: `BF16`, `bfloat16` and `torch.bfloat16` give `bf16`.

    Anything unknown is left as it is.
    """
    if not isinstance(value, str):
        return value
    name = value.strip().lower().removeprefix("torch.")
    return name if name in DTYPES else _DTYPE_NAMES.get(name, value)


def checked_budget(seconds: float) -> float:
    if not 0 < seconds <= MAX_BUDGET_S:
        remedy = f"Give a positive number of seconds, up to {MAX_BUDGET_S:,}."
        raise InputError(f"the budget is {seconds:g} s.\n  {remedy}")
    return seconds


class Table(BaseModel):
    """A TOML table. TOML has types of its own, so text is never taken for a number."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _as_spelled(cls, data: Any) -> Any:
        """Normalise the spelling of choices: `AdamW` to `adamw`, `zero-bubble` to `zero_bubble`."""
        if isinstance(data, dict) and len(data) > MAX_KEYS:
            raise ValueError(f"It has {len(data):,} keys. Check that it is the right file.")
        if not (known := _choices(cls)) or not isinstance(data, dict):
            return data
        return data | {key: spelled(data[key], known[key]) for key in known.keys() & data.keys()}


@cache
def _choices(table: type[BaseModel]) -> dict[str, list[str]]:
    by_key = {key: choices(field.annotation) for key, field in table.model_fields.items()}
    return {key: names for key, names in by_key.items() if names}


def _few_enough(ops: Any) -> Any:
    """Refuse too many ops at once. Pydantic's `max_length` would validate `MAX_OPS` first."""
    if isinstance(ops, list) and len(ops) > MAX_OPS:
        raise PydanticKnownError(
            "too_long", {"field_type": "List", "max_length": MAX_OPS, "actual_length": len(ops)}
        )
    return ops


def listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def whole(value: Any) -> Any:
    """Turn a float that is a whole number into an int, because TOML reads 1e3 as a float."""
    exact = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if exact else value


def counted(value: Any) -> Any:
    """Parse a count that is written as text: "2T", "2 trillion" and "2e12" all give 2e12."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(COUNT, value[:100].strip().lower())
    if not match or match[2] not in _POWERS:
        raise ValueError('Write it like 1e12, "2T" or "300B", with "." before any decimals.')
    return float(match[1]) * 10 ** _POWERS[match[2]]


def duration_s(value: Any) -> float:
    """The seconds in a duration such as "24h", "1.5 days" or "1d 12h"."""
    text = value.strip().lower() if isinstance(value, str) and len(value) < 100 else ""
    parts = re.findall(_DURATION_PART, text) if re.fullmatch(f"({_DURATION_PART})+", text) else []
    if not parts or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError('Write it in quotes with a unit, like "90min", "24h", "1.5d" or "2w".')
    if not (seconds := sum(float(number) * _SECONDS[unit] for number, unit in parts)):
        raise ValueError("It must be longer than zero.")
    return seconds


def _checked_duration(value: Any) -> Any:
    duration_s(value)
    return value.strip()


T = TypeVar("T")
OneOrMore = Annotated[
    list[T],
    Field(min_length=1),
    BeforeValidator(listed),
    AfterValidator(lambda values: list({repr(value): value for value in values}.values())),
]
Ops = Annotated[list[T], BeforeValidator(_few_enough)]
Name = Annotated[str, Field(min_length=1, max_length=500)]
Lower = Annotated[Name, AfterValidator(lambda name: squeezed(name) or name)]
Size = Annotated[int, Field(gt=0, lt=2**40), BeforeValidator(whole)]
Layers = Annotated[int, Field(gt=0, le=MAX_LAYERS), BeforeValidator(whole)]
Devices = Annotated[int, Field(gt=0, le=MAX_DEVICES), BeforeValidator(whole)]
Tokens = Annotated[float, Field(ge=1, le=1e24), BeforeValidator(counted)]
Duration = Annotated[str, BeforeValidator(_checked_duration)]
Rate = Annotated[float, Field(ge=1e-6, le=1e12)]
Shape = Annotated[list[Size], Field(max_length=16)]
Shard = dict[str, int]  # mesh axis to tensor dimension
TrainDtype = Annotated[Literal["bf16", "fp16", "fp32"], BeforeValidator(dtype_name)]
Dtype = Annotated[
    Literal["bf16", "fp16", "fp32", "fp64", "int64", "int32", "int16", "int8", "uint8", "bool"],
    BeforeValidator(dtype_name),
]


def is_hub_id(written: str) -> bool:
    """Whether `hf_config` could name a model on the Hugging Face hub."""
    return bool(re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(?<!\.json)", written, re.ASCII))
