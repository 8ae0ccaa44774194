"""torchtitan 0.2.2's converters for each FP8 recipe. Read from components/quantization."""

from collections.abc import Iterator
from typing import Any

from harness.trainers.launch import Launch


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


def converters(launch: Launch) -> dict[str, dict[str, dict[str, Any]]]:
    """The TOML's [quantize]: for linear layers and for experts, a converter with its keys."""
    recipe = launch.train.fp8_recipe
    own: dict[str, dict[str, Any]] = {
        # Naming this recipe would turn the FP8 all-gather off.
        "tensorwise": {
            "enable_fsdp_float8_all_gather": True,
            "precompute_float8_dynamic_scale_for_fsdp": True,
        },
        "rowwise": {"recipe_name": "rowwise"},
        "mxfp8": {"recipe_name": "mxfp8_cublas"},
    }
    name = "mx" if recipe == "mxfp8" else "float8"
    tables = {"linear": {name: own[recipe] | {"filter_fqns": ["output", "router.gate"]}}}
    if launch.graph.experts:
        tables["grouped_mm"] = {name: {"fqns": ["moe.experts"]}}
    return tables
