"""torchtitan 0.2.2's converters for each FP8 recipe. Read from components/quantization."""

from collections.abc import Iterator

from harness.trainers.config_keys import Config, Key, only_at
from harness.trainers.launch import Launch

_CONVERTERS, _FLOAT8 = "model.converters", "quantize.linear.float8"
_IN_BF16 = ["output", "router.gate"]


def refusals(launch: Launch) -> Iterator[str]:
    train, layout = launch.train, launch.layout
    if train.fp8_recipe == "mxfp8":
        if layout.tp > 1:
            yield "cannot compile MXFP8 under tp"
    elif train.matmul_dtype and launch.graph.experts and layout.pp * layout.cp > 1:
        yield "has no float8 experts under pp or cp"


def notes(launch: Launch) -> Iterator[str]:
    if not launch.train.matmul_dtype:
        return
    yield "FP8 needs torchao (pip install torchao), and is compiled: eager FP8 is no faster."
    if launch.graph.experts or launch.train.fp8_recipe == "mxfp8":
        yield "MXFP8 and FP8 experts are prototypes of torchao: use the release made for 0.2.2."
    if launch.graph.experts and launch.train.fp8_recipe == "tensorwise":
        yield "Its float8 experts are always scaled by row. The estimate scales them by tensor."


def _converters(recipe: str, has_experts: object) -> list[str]:
    layers = ("linear", "grouped_mm") if has_experts else ("linear",)
    return [f"quantize.{layer}.{'mx' if recipe == 'mxfp8' else 'float8'}" for layer in layers]


def _written_converters(launch: Launch) -> list[str] | None:
    train = launch.train
    return _converters(train.fp8_recipe, launch.graph.experts) if train.matmul_dtype else None


def _named(config: Config) -> list[str]:
    """The config's converters. Before 0.2, they were "float8" and "mx"."""
    given = config[_CONVERTERS]
    names = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
    return [name if "." in name else f"quantize.linear.{name}" for name in names if name]


def _recipe(config: Config) -> str | None:
    if "quantize.linear.mx" in _named(config):
        return "mxfp8"
    if _FLOAT8 not in _named(config):
        return None
    is_rowwise = (config[f"{_FLOAT8}.recipe_name"] or "").startswith("rowwise")
    return "rowwise" if is_rowwise else "tensorwise"


def _has_modelled_converters(config: Config) -> bool:
    recipe = _recipe(config)
    return set(_named(config)) == set(
        _converters(recipe, config.sizes.get("experts")) if recipe else ()
    )


def _modules(names: list[str]) -> set[str]:
    return {name.removeprefix("moe.") for name in names}


def _key(name: str, default: object, value: object, *recipes: str, of_experts: bool = False) -> Key:
    """A key that has this value under these recipes, both in an export and in the estimate."""

    def write(launch: Launch) -> object:
        is_used = launch.train.matmul_dtype and launch.train.fp8_recipe in recipes
        return value if is_used and (launch.graph.experts or not of_experts) else None

    def is_modelled(config: Config) -> bool:
        if _recipe(config) not in recipes:
            return True
        if not isinstance(value, list):
            return bool(config[name] == value)
        given = config[name].split(",") if isinstance(config[name], str) else config[name]
        differing = _modules(given) ^ _modules(value)
        return differing <= (set() if config.sizes.get("experts") else {"router.gate", "experts"})

    kind = list[str] | str if isinstance(value, list) else type(value)
    return Key(name, kind, default, write, is_modelled=is_modelled)


_SCALED = ("tensorwise", "rowwise")
KEYS = (
    Key(
        _CONVERTERS,
        list[str] | str,
        [],
        _written_converters,
        {
            "train.matmul_dtype": lambda config: _recipe(config) and "fp8",
            "train.fp8_recipe": _recipe,
        },
        _has_modelled_converters,
    ),
    # Naming the tensorwise recipe would turn the FP8 all-gather off.
    _key(f"{_FLOAT8}.enable_fsdp_float8_all_gather", False, True, "tensorwise"),
    _key(f"{_FLOAT8}.precompute_float8_dynamic_scale_for_fsdp", False, True, "tensorwise"),
    _key(f"{_FLOAT8}.recipe_name", None, "rowwise", "rowwise"),
    _key(f"{_FLOAT8}.filter_fqns", [], _IN_BF16, *_SCALED),
    only_at(f"{_FLOAT8}.emulate", False),
    _key("quantize.linear.mx.recipe_name", "mxfp8_cublas", "mxfp8_cublas", "mxfp8"),
    _key("quantize.linear.mx.filter_fqns", ["output"], _IN_BF16, "mxfp8"),
    only_at("quantize.linear.mx.mxfp8_dim1_cast_kernel_choice", "triton"),
    _key("quantize.grouped_mm.float8.fqns", [], ["moe.experts"], *_SCALED, of_experts=True),
    _key("quantize.grouped_mm.mx.fqns", [], ["moe.experts"], "mxfp8", of_experts=True),
    only_at("quantize.grouped_mm.mx.recipe_name", "mxfp8"),
)
