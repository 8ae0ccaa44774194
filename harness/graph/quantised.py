"""What a config's `quantization_config` says about how the checkpoint's weights are stored."""

from typing import Any, NamedTuple

_SKIPPED = ("modules_to_not_convert", "llm_int8_skip_modules", "ignored_layers")
METHODS = ("bitsandbytes", "fp8", "mxfp4")


class Quantised(NamedTuple):
    dtype: str  # as `train.base_dtype` names it
    skipped: tuple[str, ...] = ()  # modules that stay in 16 bits
    only_experts: bool = False


def quantised_as(settings: Any) -> Quantised | None:
    """None if the method is not one of `METHODS`."""
    if not isinstance(settings, dict):
        return None
    flags = {key.strip("_") for key, value in settings.items() if value is True}
    is_bitsandbytes = flags & {"load_in_4bit", "load_in_8bit"}  # early ones name no method
    method = settings.get("quant_method", "bitsandbytes" if is_bitsandbytes else None)
    if method not in METHODS:
        return None
    lists = (names for key in _SKIPPED if isinstance(names := settings.get(key), list))
    skipped = tuple(name for names in lists for name in names if isinstance(name, str))
    if method == "bitsandbytes":  # its fp4 takes the bytes and the work that its nf4 does
        return Quantised("int8" if "load_in_8bit" in flags else "nf4", skipped)
    return Quantised(method, skipped, only_experts=method == "mxfp4")
