"""`Launch`, the job that a trainer's config is written from, and helpers for writing one."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from pprint import pformat
from typing import Any

from harness.graph.graph import Graph
from harness.layout.layout import Layout
from harness.layout.mesh import expert_ranks
from harness.spec.framework import shipped_frameworks
from harness.spec.schema import Spec, TrainSpec


@dataclass(frozen=True)
class Launch:
    """A training job under one layout."""

    spec: Spec
    graph: Graph
    layout: Layout
    stage_layers: tuple[int, ...] = ()  # of each of the pp × vpp chunks
    nvlink_domain: int = 1  # the job's devices in each

    @property
    def train(self) -> TrainSpec:
        return self.spec.train

    @property
    def sizes(self) -> Mapping[str, Any]:
        return self.graph.sizes

    def value(self, spec_key: str) -> Any:
        """A dotted key of `[train]` or `[plan]`, with its default filled in."""
        table, _, key = spec_key.partition(".")
        if table == "plan":
            return getattr(self.layout, key)
        defaults = {"seq": self.graph.seq, "global_batch": self.graph.batch}
        return defaults.get(key, getattr(self.train, key))

    @property
    def data_ranks(self) -> int:
        """The number of ranks that hold the same weights, or ZeRO shards of them."""
        return self.layout.dp * self.layout.cp

    @property
    def shard_ranks(self) -> int:
        """The number of ranks in one ZeRO group; 1 without ZeRO."""
        return (self.layout.zero_group or self.data_ranks) if self.layout.zero else 1

    @property
    def expert_tp(self) -> int:
        """The tensor-parallel ranks that each hold a slice of the same experts."""
        return expert_ranks(self.layout).etp

    @property
    def steps(self) -> int | None:
        return self.train.steps(self.graph.batch * self.graph.seq)

    @property
    def has_documents(self) -> bool:
        """Whether a sequence packs several documents."""
        return 0 < (self.train.doc_len or 0) < self.graph.seq

    @property
    def nodes(self) -> int:
        return ceil(self.spec.mesh.devices / self.spec.mesh.node_size)

    @property
    def hosts_per_domain(self) -> int:
        return ceil(self.nvlink_domain / self.spec.mesh.node_size)

    @property
    def torchrun(self) -> str:
        mesh = self.spec.mesh
        if self.nodes == 1:
            return f"torchrun --standalone --nproc-per-node {mesh.devices}"
        return (
            f"torchrun --nnodes {self.nodes} --nproc-per-node "
            f'{mesh.node_size} --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR"'
        )


def lacked_settings(launch: Launch, name: str, routings: Sequence[str] = ()) -> Iterator[str]:
    """What a shipped trainer's `trainer.toml` rules out. It has real routing, and `routings`."""
    offered = shipped_frameworks()[name].offered
    if launch.graph.experts:
        offered["routing"] = ["real", *routings]
    for key, values in offered.items():
        if (value := getattr(launch.train, key)) not in values:
            yield f"it has no train.{key} = {json.dumps(value)}"


def shared_notes(launch: Launch) -> Iterator[str]:
    """The notes that hold under every trainer."""
    if launch.graph.experts and launch.train.routing == "balanced":
        yield (
            "Routing is balanced by force, which is for benchmarks only: the router is ignored. "
            'To train, plan with train.routing = "real".'
        )
    if launch.hosts_per_domain > 1:
        yield (
            f"Each {launch.hosts_per_domain} nodes, in the order of their ranks, must share an "
            "NVLink domain. The Slurm script asks for that with --segment."
        )


def comments(*lines: str) -> str:
    """Lines as shell or TOML comments. Unprintables become spaces, so no user text ends a line."""
    shown = ("".join(char if char.isprintable() else " " for char in line) for line in lines)
    return "".join(f"# {line}\n" for line in shown)


def filled_script(template: Path, job: Mapping[str, Any], header: Sequence[str] = ()) -> str:
    """A Python script of the package, with `job` as the literal value of its `JOB`."""
    blank, text = "JOB: dict[str, Any] = {}\n", template.read_text(encoding="utf-8")
    before, after = text.split(blank)
    before = "".join(line for line in before.splitlines(True) if not line.startswith("# mypy:"))
    items = (f"    {key!r}: {pformat(value, sort_dicts=False)},\n" for key, value in job.items())
    # The header is not first, since Python reads an encoding from a comment in the first two lines.
    return f"{before}{comments(*header)}JOB: dict[str, Any] = {{\n{''.join(items)}}}\n{after}"


def shell_path(name: str) -> str:
    """A file of the working folder, as one word of a shell command that is taken for no option."""
    return shlex.quote(f"./{name}")


def slurm_script(launch: Launch, command: str, header: Sequence[str]) -> str:
    """A script for `sbatch` that runs a shell command on each node, with the script's arguments."""
    on_each_node = f'export NODE_RANK="$SLURM_NODEID"; exec {command}'
    hosts = launch.hosts_per_domain
    segment = f"#SBATCH --segment={hosts}\n" if hosts > 1 else ""
    return (
        "#!/bin/sh\n"
        f"#SBATCH --nodes={launch.nodes}\n"
        f"{segment}"
        "#SBATCH --ntasks-per-node=1\n"
        f"#SBATCH --gpus-per-node={launch.spec.mesh.node_size}\n"
        "#SBATCH --exclusive\n"
        "set -e\n"
        f"{comments(*header)}"
        'MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)\n'
        "export MASTER_ADDR\n"
        f'srun --kill-on-bad-exit=1 sh -c {shlex.quote(on_each_node)} sh "$@"\n'
    )
