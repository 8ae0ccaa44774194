"""`harness dry-run`: a command on the dry GPU, then its step from the cost table."""

from collections.abc import Sequence
from pathlib import Path

from harness.costs.cost_model import CostModel
from harness.costs.device import shipped_device
from harness.costs.roofline import Cluster
from harness.costs.table import CostTable
from harness.dry.record import DryRun, DryStep
from harness.dry.run import dry_run
from harness.simulate.dry_step import estimate_step
from harness.spec.schema import MeshSpec


def estimated_dry_run(
    command: Sequence[str],
    device: str,
    ranks: int | None,
    rank: int,
    steps: int,
    time_limit_s: float,
    costs: Path | None,
) -> tuple[DryRun, DryStep]:
    card = shipped_device(device)
    _, rows = CostTable(costs).known(card.name)  # first, so that a bad table wastes no run
    run = dry_run(command, card, ranks, rank, steps, time_limit_s)
    per_node = min(run.usage.node_size or card.host_size, run.usage.ranks)
    mesh = MeshSpec(
        device=card.name, nodes=-(-run.usage.ranks // per_node), devices_per_node=per_node
    )
    return run, estimate_step(run, CostModel(Cluster.of(mesh, card), rows))
