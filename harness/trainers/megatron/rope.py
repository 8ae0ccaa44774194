"""A model's `rope_scaling`, as transformers writes it, to and from Megatron-LM's flags."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from harness.spec.fields import whole
from harness.trainers.megatron.arguments import Arguments, Flag, Flags, number, switch


class Scaling(NamedTuple):
    flags: Mapping[str, str]  # for each key of `rope_scaling` that has one
    fixed: Mapping[str, Any]  # the one value that Megatron has for each of the other keys


_LLAMA3 = Scaling(
    {"factor": "--rope-scaling-factor"},
    {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192},
)
_LINEAR = Scaling({"factor": "--rotary-seq-len-interpolation-factor"}, {})
_ANY_YARN = {
    "factor": "--rotary-scaling-factor",
    "mscale": "--mscale",
    "mscale_all_dim": "--mscale-all-dim",
}
_YARN = Scaling(
    _ANY_YARN
    | {
        "original_max_position_embeddings": "--yarn-original-max-position-embeddings",
        "beta_fast": "--yarn-beta-fast",
        "beta_slow": "--yarn-beta-slow",
    },
    {"truncate": True},
)
_LATENT_YARN = Scaling(
    _ANY_YARN | {"original_max_position_embeddings": "--original-max-position-embeddings"},
    {"truncate": True, "beta_fast": 32, "beta_slow": 1},
)
_DEFAULTS = {"--rope-scaling-factor": 8, "--original-max-position-embeddings": 4096}
# `scaling_flags` writes these, and `stated_scaling` reads them.
FLAGS: Flags = {"--use-rope-scaling": Flag(switch)} | {
    flag: Flag(number, default=_DEFAULTS.get(flag))
    for scaling in (_LLAMA3, _LINEAR, _YARN, _LATENT_YARN)
    for flag in scaling.flags.values()
}


def is_rotary(args: Arguments) -> bool:
    is_named = args["--position-embedding-type"] in ("rope", "yarn", "mrope")
    return is_named or args["--use-rotary-position-embeddings"] or args["--multi-latent-attention"]


def is_learned(args: Arguments) -> bool:
    is_named = args["--position-embedding-type"] == "learned_absolute"
    return is_named and not (is_rotary(args) or args["--no-position-embedding"])


def stated_scaling(args: Arguments) -> dict[str, Any] | None:
    if args["--multi-latent-attention"]:
        rope_type, scaling = "yarn", _LATENT_YARN
    elif args["--position-embedding-type"] == "yarn":
        rope_type, scaling = "yarn", _YARN
    elif args["--use-rope-scaling"]:
        rope_type, scaling = "llama3", _LLAMA3
    else:
        rope_type, scaling = "linear", _LINEAR
    given = {key: args[flag] for key, flag in scaling.flags.items() if args[flag] is not None}
    if given.get("factor", 1) == 1 or not is_rotary(args):
        return None
    return {"rope_type": rope_type, **scaling.fixed} | {key: whole(given[key]) for key in given}


def scaling_flags(sizes: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that switch the scaling on and set it; none if Megatron lacks its kind."""
    if not (scaling := _scaling(sizes)):
        return {}
    # Some of the flags take only integers.
    flags = {flag: whole(sizes["rope_scaling"].get(key)) for key, flag in scaling.flags.items()}
    if scaling is _LLAMA3:
        return {"--use-rope-scaling": True} | flags
    if scaling is _YARN:
        return {"--position-embedding-type": "yarn"} | flags
    return flags


def dropped_scaling(sizes: Mapping[str, Any]) -> list[str]:
    """What of the scaling has no flag, each as `key = value`."""
    written = sizes["rope_scaling"]
    if not (scaling := _scaling(sizes)):
        return [f"rope_type = {written.get('rope_type')}"] if written else []
    return [
        f"{key} = {value}"
        for key, value in written.items()
        if key not in ("rope_type", *scaling.flags) and value not in (None, scaling.fixed.get(key))
    ]


def _scaling(sizes: Mapping[str, Any]) -> Scaling | None:
    rope_type, factor = (sizes["rope_scaling"].get(key) for key in ("rope_type", "factor"))
    if not factor:
        return None
    if sizes.get("kv_rank"):  # latent attention always runs YaRN, which at factor 1 is plain rope
        return _LATENT_YARN if rope_type == "yarn" else None
    if rope_type == "yarn" and not sizes.get("mtp_layers"):
        return _YARN
    if rope_type == "linear" and isinstance(whole(factor), int):
        return _LINEAR
    return _LLAMA3 if rope_type == "llama3" else None
