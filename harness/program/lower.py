"""A sharded graph's collectives as named work, with what each can hide behind."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from harness.graph.graph import SEQUENCE
from harness.layout.layout import MICRO, Layout
from harness.layout.mesh import dimension_of, groups_of, splits_data
from harness.program import experts, fp8
from harness.program.activations import Activations, op_of, tensor_of
from harness.program.liveness import Liveness
from harness.program.op_work import host_of
from harness.program.optimizer import Optimizer
from harness.program.owners import MODES, Owners
from harness.program.work import (
    Communication,
    Lane,
    Message,
    Phase,
    Reshard,
    Routed,
    ShardedOp,
    Work,
)
from harness.shard.placement import Collective
from harness.shard.sharded import Compute, Instruction, Move, Segment
from harness.spec.schema import Spec


class CommunicationLowering:
    """The collectives that the placements of one micro-batch's tensors need."""

    def __init__(
        self, spec: Spec, liveness: Liveness, optimizer: Optimizer, gpu: bool, per_op: bool
    ) -> None:
        self.spec, self.liveness, self.optimizer, self.per_op = spec, liveness, optimizer, per_op
        self.sharded = sharded = liveness.sharded
        self.is_uneven = experts.is_uneven(spec, gpu)
        self.weights = {tensor.name for tensor in sharded.graph.inputs if tensor.usage != "data"}
        has_sp = any(SEQUENCE in names for names in sharded.mesh.logical_axes)
        can_hide_tp = has_sp or not spec.framework.tp_overlap_needs_sp
        self.hides_tp = spec.train.overlap == "all" and can_hide_tp

    def work(self, activations: Activations) -> Iterator[Work]:
        for index, segment in enumerate(self.sharded.segments):
            # A sharding that was chosen op by op moves its weights in buckets, as ZeRO does.
            bucketed = {
                instruction
                for instruction in segment.instructions
                if self.per_op and self._moves_weight(instruction)
            }
            yield from self._passes(segment, Owners.segment(index), bucketed)
            for mode in MODES:
                owner, rerun = Owners.segment(index, mode), activations.saved[mode][index].rerun
                yield from self._buckets(bucketed, rerun, owner)
                for instruction in rerun:
                    if instruction not in bucketed:
                        yield from self._work(instruction, Phase.RECOMPUTE, owner, mode)

    def _passes(
        self, segment: Segment, owner: int, bucketed: Collection[Instruction]
    ) -> Iterator[Work]:
        for instruction in segment.instructions:
            if (instruction.forward or instruction.backward) and instruction not in bucketed:
                yield from self._work(instruction, Phase.FORWARD, owner)
                # The gradient of a weight is summed once for all micro-batches.
                phase = Phase.STEP_END if self._moves_weight(instruction) else Phase.BACKWARD
                yield from self._work(instruction, phase, owner)

    def _work(
        self, instruction: Instruction, phase: Phase, owner: int, recompute: str = "none"
    ) -> Iterator[Work]:
        backward = phase in (Phase.BACKWARD, Phase.STEP_END)
        collectives = instruction.backward if backward else instruction.forward
        listed = [c for c in collectives if not (backward and self._left_to_zero(instruction, c))]
        is_torchs_ring = self.spec.framework.rotates_fp32_gradients
        for *others, last in _joined(listed):
            name, lane = (
                f"{instruction.node.name} ({last.kind})",
                self._lane(instruction, last, phase, recompute),
            )
            parts = tuple((kind, axis) for kind, axis, _ in (*others, last))
            task = Communication(self._origin(instruction), backward, parts)
            node, role = instruction.node, instruction.node.role
            if self._moves_tokens(instruction, last):
                task, role, lane = self._as_dispatched(task, instruction), "dispatch", Lane.DISPATCH
            elif self._gathers_for_experts(instruction, last):
                task = task._replace(share=self.sharded.graph.sizes["top_k"])
                lane = Lane.BLOCKING
            elif self._gathers_fp8(instruction, last, backward):
                task = task._replace(share=0.5)
            elif lane == Lane.BEHIND_ATTENTION and last.kind == "reduce_scatter" and is_torchs_ring:
                task = task._replace(share=2, sent_as="all_to_all")
            host = host_of(self.spec, role, bool(node.block))
            yield Work(name, role, phase, lane, task, owner, host=host)

    def _moves_tokens(self, instruction: Instruction, collective: Collective) -> bool:
        is_routed = instruction.node.role in ("dispatch", "expert") and not self.per_op
        return is_routed and collective.kind == "all_to_all" and "top_k" in self.sharded.graph.sizes

    def _as_dispatched(self, task: Communication, instruction: Instruction) -> Communication:
        """The gradient of a dispatch travels as a combine does, and the reverse."""
        hidden = self.sharded.types[instruction.inputs[0]].shape[-1]
        is_combine = (instruction.node.role == "dispatch") != task.backward
        routed = Routed(
            self.spec.train.dispatcher, hidden, self.sharded.graph.sizes["top_k"], is_combine
        )
        return task._replace(
            routed=routed,
            on_busiest=self.is_uneven,
            before_gathering=self.spec.framework.fuses_permutation,
        )

    def _gathers_for_experts(self, instruction: Instruction, collective: Collective) -> bool:
        """Megatron gathers an expert's rows over etp, and the graph the tokens that they copy."""
        is_routed = instruction.node.role == "dispatch" and self.spec.framework.fuses_permutation
        return is_routed and dimension_of(collective.axis) == "tp"

    def _gathers_fp8(
        self, instruction: Instruction, collective: Collective, backward: bool
    ) -> bool:
        """Whether it gathers an FP8 matmul's input, or its result's gradient."""
        if not (collective.kind == "all_gather" and isinstance(instruction, Move)):
            return False
        matmuls = self.liveness.fp8_results if backward else self.liveness.fp8_inputs
        name = self.liveness.root(instruction.inputs[0] if backward else instruction.outputs[0])
        return name in matmuls and fp8.gathers_in_fp8(self.spec)

    def _lane(
        self, instruction: Instruction, collective: Collective, phase: Phase, recompute: str
    ) -> Lane:
        """What the collective overlaps. `simulate/passes.py` says how much of it is hidden."""
        dimension = dimension_of(collective.axis)
        if (
            dimension == "cp"
            and isinstance(instruction, Compute)
            and instruction.node.role == "mixer"
        ):
            return Lane.BEHIND_ATTENTION  # a ring
        if dimension != "tp" or collective.kind == "all_to_all" or phase == Phase.STEP_END:
            return Lane.BLOCKING
        # While the gradient of a linear layer's weight is computed, that of its input can travel,
        # and so can an input that is gathered again. The gradient of its output cannot.
        beside_weight_gradient = (phase == Phase.BACKWARD and collective.kind != "all_gather") or (
            phase == Phase.RECOMPUTE and recompute != "full"
        )
        hides_backward = self.spec.framework.hides_backward_tp and beside_weight_gradient
        return Lane.BEHIND_MATMUL if self.hides_tp or hides_backward else Lane.BLOCKING

    def _origin(self, instruction: Instruction) -> ShardedOp | Reshard:
        if isinstance(instruction, Compute):
            return op_of(instruction)
        assert isinstance(instruction, Move)
        target = self.sharded.placements[instruction.outputs[0]]
        return Reshard(tensor_of(self.sharded, instruction.inputs[0]), target, instruction.gradient)

    def _moves_weight(self, instruction: Instruction) -> bool:
        return isinstance(instruction, Move) and instruction.inputs[0] in self.weights

    def _left_to_zero(self, instruction: Instruction, collective: Collective) -> bool:
        """Whether it sums a gradient over the replicas, as `zero.py` does for a whole group."""
        sharded, axis = self.sharded, collective.axis
        if sharded.graph.placed or not (splits_data(axis) and isinstance(instruction, Move)):
            return False
        # A weight that is sliced by tokens, such as a table of positions, is padded with zeros.
        is_sliced = collective.kind == "all_gather" and instruction.inputs[
            0
        ] in sharded.sample_free(sharded.mesh.axes.index(axis))
        return is_sliced or collective.kind == "all_reduce"

    def _buckets(
        self, moves: Collection[Instruction], rerun: Iterable[Instruction], owner: int
    ) -> Iterator[Work]:
        """The collectives that move these weights. Those of one kind on one axis go together."""
        if not moves:
            return
        sharded, totals = self.sharded, defaultdict[tuple[Phase, str, str], float](float)
        forward, backward = Phase.STEP_START, Phase.STEP_END
        if MICRO in sharded.mesh.axes:
            forward, backward = Phase.FORWARD, Phase.BACKWARD
        for instruction in moves:
            weight = sharded.types[instruction.inputs[0]]
            wider = self.optimizer.gradient_bytes(weight) / max(weight.nbytes, 1)
            for kind, axis, size in instruction.forward:
                totals[forward, kind, axis] += size
            for kind, axis, size in instruction.backward:
                # A gradient that stays whole can be summed after the last micro-batch.
                totals[Phase.STEP_END if kind == "all_reduce" else backward, kind, axis] += (
                    size * wider
                )
        for instruction in rerun:
            for kind, axis, size in instruction.forward if instruction in moves else ():
                totals[backward, kind, axis] += size
        groups = groups_of(sharded.graph, sharded.mesh, Layout())
        for (phase, kind, axis), total in sorted(totals.items()):
            if axis != MICRO:
                message = Message(kind, axis, groups[axis], total)
                yield Work(f"weights ({kind})", "other", phase, Lane.DATA, message, owner)


def _joined(collectives: Iterable[Collective]) -> list[list[Collective]]:
    """Those that follow each other and run as one, among the ranks of all their axes.

    They are an expert's all-to-alls, or one collective on the parts of one dimension.
    """
    runs: list[list[Collective]] = []
    for collective in collectives:
        last = runs[-1][-1] if runs else None
        if (
            last
            and last.kind == collective.kind
            and (
                last.kind == "all_to_all"
                or ("." in last.axis and dimension_of(last.axis) == dimension_of(collective.axis))
            )
        ):
            runs[-1].append(collective)
        else:
            runs.append([collective])
    return runs
