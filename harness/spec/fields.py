"""The kinds of value that a spec holds, and their limits."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from harness.errors import InputError

MAX_SPEC_BYTES = 16 * 2**20
MAX_OPS = 200_000
MAX_LAYERS = 10_000
MAX_DEVICES = 2**20
MAX_SWEEP_POINTS = 100_000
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
    "float": "fp32",
    "double": "fp64",
    "long": "int64",
    "int": "int32",
}


def dtype_name(value: Any) -> Any:
    """`bf16` for `BF16`, `bfloat16` and `torch.bfloat16`. Anything unknown is left as it is."""
    if not isinstance(value, str):
        return value
    name = value.lower().removeprefix("torch.")
    return name if name in DTYPES else _DTYPE_NAMES.get(name, value)


def checked_budget(seconds: float) -> float:
    if not 0 < seconds <= MAX_BUDGET_S:
        remedy = f"Give a positive number of seconds, up to {MAX_BUDGET_S:,}."
        raise InputError(f"the budget is {seconds:g} s.\n  {remedy}")
    return seconds


class Table(BaseModel):
    """A TOML table. TOML has types of its own, so none is converted into another."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


T = TypeVar("T")
OneOrMore = Annotated[
    list[T],
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    AfterValidator(lambda values: list({repr(each): each for each in values}.values())),
]
Name = Annotated[str, Field(min_length=1, max_length=500)]
Size = Annotated[int, Field(gt=0, lt=2**40)]
Layers = Annotated[int, Field(gt=0, le=MAX_LAYERS)]
Devices = Annotated[int, Field(gt=0, le=MAX_DEVICES)]
Rate = Annotated[float, Field(ge=1e-6, le=1e12)]
Shape = Annotated[list[Size], Field(max_length=16)]
Shard = dict[str, int]  # mesh axis to tensor dimension
TrainDtype = Annotated[Literal["bf16", "fp16", "fp32"], BeforeValidator(dtype_name)]
Dtype = Annotated[
    Literal["bf16", "fp16", "fp32", "fp64", "int64", "int32", "int16", "int8", "uint8", "bool"],
    BeforeValidator(dtype_name),
]
