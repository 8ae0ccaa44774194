"""A spec's graph and rank programs, built once for all the meshes that can share them."""

import logging
from copy import copy
from dataclasses import replace

from harness.costs.device import Device
from harness.graph.build import build_graph
from harness.graph.graph import Graph
from harness.program.programs import Programs
from harness.search.recipes import device_defaults
from harness.spec.schema import Spec

log = logging.getLogger("harness")


class SharedPrograms:
    """The programs of specs that differ only in their `[mesh]` and `[train]`."""

    def __init__(self) -> None:
        self._programs: dict[object, Programs] = {}

    def get(self, spec: Spec, device: Device) -> Programs:
        """Programs whose `spec` is this one, with the device's defaults."""
        if (key := _key(spec, device)) not in self._programs:
            self._programs[key] = Programs(*graph_on(spec, device), device.gpu)
        programs = copy(self._programs[key])  # the copies have their caches in common
        programs.spec = spec.with_train(**device_defaults(spec, device))
        return programs


def graph_on(spec: Spec, device: Device) -> tuple[Spec, Graph]:
    """The spec with the device's defaults, and its graph, whose warnings are logged."""
    defaults = device_defaults(spec, device)
    graph = build_graph(spec := spec.with_train(**defaults))
    if assumed := {f"train.{key}": value for key, value in defaults.items()}:
        graph = replace(graph, assumed={**graph.assumed, **assumed})
    for warning in graph.warnings:
        log.warning("warning: %s", warning)
    if "none" not in (spec.plan.recompute or ["none"]) and not graph.blocks:
        log.warning("warning: plan.recompute reruns repeated blocks, and this model has none.")
    return spec, graph


def _key(spec: Spec, device: Device) -> object:
    """All that a graph and its programs depend on, of what differs between a spec's meshes."""
    model, mesh = spec.model, spec.mesh
    # Without a batch, a family's follows the devices. A module is checked against their number.
    any_size = spec.train.global_batch and model and (model.family or model.hf_config)
    size = None if any_size else mesh.devices
    axes = tuple((mesh.axes or {}).items())
    return spec.train.model_dump_json(), size, axes, device.gpu, device.bf16
