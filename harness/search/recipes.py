"""Refuse a recipe (bf16, FP8, offload) that the device or the trainer cannot run."""

import json
from typing import get_args

from harness.costs.device import Device, shipped
from harness.spec.framework import Fp8Recipe
from harness.spec.schema import Spec


def device_defaults(spec: Spec, device: Device) -> dict[str, str]:
    """The keys of `[train]` that the spec leaves out, and whose default differs on this device."""
    defaults = {}
    if spec.train.dtype == "bf16" and not device.bf16:
        defaults["dtype"] = "fp16"
    if spec.framework.uses_sdpa and device.architecture in ("hopper", "blackwell"):
        defaults["attention"] = "cudnn"
    return {key: value for key, value in defaults.items() if not spec.states(key)}


def check_recipes(spec: Spec, device: Device) -> None:
    _check_trainer(spec)
    needed = {"mxfp8": ("blackwell", "cdna4", ""), "blockwise": ("hopper", "blackwell", "")}
    usable = [
        recipe
        for recipe in get_args(Fp8Recipe)
        if device.architecture in needed.get(recipe, [device.architecture])
    ]
    if spec.train.fp8_recipe not in usable:
        cause = f"{device.name} has no {spec.train.fp8_recipe} matmuls."
        raise spec.error(("train", "fp8_recipe"), cause, f"It has {', '.join(usable)}.")
    if spec.train.dtype == "bf16" and not device.bf16:
        remedy = 'Set dtype = "fp16" under [train], or plan for another device.'
        raise spec.error(("train", "dtype"), f"{device.name} has no bf16.", remedy)
    if spec.train.matmul_dtype and not device.fp8_tflops:
        with_fp8 = ", ".join(name for name, other in shipped().items() if other.fp8_tflops)
        remedy = f"Remove it, or plan for one of: {with_fp8}."
        if device.name in spec.devices:
            remedy = f"Remove it, or give the device's fp8_tflops under [devices.{device.name}]."
        raise spec.error(("train", "matmul_dtype"), f"{device.name} has no FP8.", remedy)
    if (spec.train.offload != "none" or spec.train.offload_layers) and not device.gpu:
        key = "offload_layers" if spec.train.offload == "none" else "offload"
        cause = f"the plan is for {device.name}, whose memory is the host's already."
        raise spec.error(("train", key), cause, "Remove it, or plan for a GPU.")


def _check_trainer(spec: Spec) -> None:
    trainer = spec.framework
    for key, values in trainer.offered.items():
        if (value := getattr(spec.train, key)) not in values:
            cause = f"{trainer.name} has no {key} = {json.dumps(value)}."
            known = ", ".join(dict.fromkeys(map(json.dumps, values)))
            raise spec.error(("train", key), cause, f"It has {known}. Or name another framework.")
    if spec.plan.modules and trainer.selective == "alternate":
        cause = f"{trainer.name}'s selective recompute goes by op, and not by module."
        raise spec.error(("plan", "recompute_modules"), cause, "Remove it.")
    if spec.plan.modules and (spec.plan.recompute or ["selective"]) != ["selective"]:
        cause, remedy = "only selective recompute has modules.", 'Set recompute = "selective".'
        raise spec.error(("plan", "recompute_modules"), cause, remedy)
