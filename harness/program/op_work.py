"""The ops of a micro-batch as named work: the graph's, or a trainer's own kernels."""

from collections.abc import Iterable, Iterator, Mapping

from harness.graph.arguments import torch_dtype
from harness.graph.graph import EXPERT, Node
from harness.program import experts, fp8
from harness.program.activations import Activations, op_of, tensor_of
from harness.program.deferral import deferred_factors
from harness.program.liveness import Liveness
from harness.program.owners import MODES, Owners
from harness.program.work import GradientSum, Host, Kernel, Lane, OpPass, Phase, Work, lane_of
from harness.shard.sharded import Compute, Instruction, Segment
from harness.spec.schema import Role, Spec

_KERNEL_SHARE = 0.25  # of an op's time on the host, for a kernel that is launched without Python


def host_of(spec: Spec, role: Role, in_layer: bool) -> Host:
    """Partial CUDA graphs hold the layers, but for the ops whose shapes depend on the routing."""
    graphs = spec.train.cuda_graphs
    is_static = in_layer and role not in ("dispatch", "expert")
    return Host(launches=not (graphs == "full" or (graphs == "partial" and is_static)))


def impl_key(node: Node) -> str:
    """The key of a node's implementation: its fused kernel's name, or else its op and its own."""
    return node.kernel_name or f"{node.instance.call.op.name} at {node.name}"


class OpLowering:
    def __init__(self, spec: Spec, liveness: Liveness, impls: Mapping[str, str], gpu: bool) -> None:
        self.spec, self.liveness, self.sharded, self.impls = spec, liveness, liveness.sharded, impls
        self.is_uneven = experts.is_uneven(spec, gpu)
        self.splits_fp8 = not fp8.runs_as_one_op(spec)

    def work(self, activations: Activations) -> Iterator[Work]:
        """The ops of one micro-batch, and those that each mode of recompute runs again."""
        for index, segment in enumerate(self.sharded.segments):
            yield from self._passes(segment.instructions, Owners.segment(index))
            yield from self._gradient_sums(segment, Owners.segment(index))
            for mode in MODES:
                rerun, owner = activations.saved[mode][index].rerun, Owners.segment(index, mode)
                again = (work for work in self._passes(rerun, owner) if work.phase == Phase.FORWARD)
                yield from (work._replace(phase=Phase.RECOMPUTE) for work in again)

    def _passes(self, instructions: Iterable[Instruction], owner: int) -> Iterator[Work]:
        framework, is_routed = self.spec.framework, False
        cast: set[str] = set()  # the inputs of FP8 matmuls so far
        for instruction in instructions:
            if not isinstance(instruction, Compute):
                continue
            node = instruction.node
            if node.role == "dispatch" and framework.fuses_permutation:
                continue
            if is_grouped := experts.is_grouped_matmul(node):
                yield from self._routing(instruction, owner) if not is_routed else ()
                yield from self._accumulation(instruction, owner)
                is_routed = True
            host = host_of(self.spec, node.role, bool(node.block))
            if fp8.is_fp8(node) and self.splits_fp8:
                # Matmuls with one input are one in a trainer that packs them, or that is compiled.
                shares_cast = framework.keeps_fp8 or self.spec.kernels == "compile"
                own = self._fp8(instruction, owner, not (shares_cast and node.inputs[0] in cast))
                cast.add(node.inputs[0])
            else:
                own = self._plain(instruction, owner)
            for work in own:
                yield work._replace(host=self._host(work, is_grouped, is_eager=host.launches))

    def _host(self, work: Work, is_grouped: bool, is_eager: float) -> Host:
        """One call of a module launches all the kernels of an FP8 matmul's pass."""
        framework, is_gemm = self.spec.framework, work.lane == Lane.MATMUL
        calls = is_gemm and not (isinstance(work.task, Kernel) and work.weight_gradient_share)
        modules = (calls or work.lane == Lane.ATTENTION) and framework.calls_modules
        per_expert = is_grouped and framework.launches_each_expert
        is_cast = isinstance(work.task, Kernel) and not is_gemm
        launches = _KERNEL_SHARE if is_cast else 1
        return Host(is_eager * launches, is_eager * modules, is_eager * per_expert)

    def _plain(self, instruction: Compute, owner: int) -> Iterator[Work]:
        node, op = instruction.node, op_of(instruction)
        impl, on_busiest = self.impls.get(impl_key(node), "eager"), self._on_busiest(node.role)
        forward, backward = (OpPass(op, back, impl, on_busiest) for back in (False, True))
        yield Work(node.name, node.role, Phase.FORWARD, lane_of(node), forward, owner)
        if instruction.instance.has_backward:
            share = 0.0
            if factors := deferred_factors(self.sharded.graph, node):
                share = 0.5 if node.instance.call.operands[factors.input].requires_grad else 1.0
            yield Work(node.name, node.role, Phase.BACKWARD, lane_of(node), backward, owner, share)

    def _fp8(self, instruction: Compute, owner: int, casts_input: bool) -> Iterator[Work]:
        node = instruction.node
        for phase, lane, kernel in fp8.parts_of(self.spec, instruction.instance, casts_input):
            name, on_busiest, deferred = node.name, self._on_busiest(node.role), False
            if isinstance(kernel, fp8.Cast):
                name += f" (FP8 {kernel.operand})"
                on_busiest &= kernel.operand != "weight"
            else:
                deferred = kernel.gives == "weight gradient"
            task = Kernel(op_of(instruction), kernel, on_busiest)
            yield Work(name, node.role, phase, lane, task, owner, deferred)

    def _routing(self, first: Compute, owner: int) -> Iterator[Work]:
        """What goes with a layer's first expert matmul: the permutation, and the host's work."""
        if not self.spec.framework.fuses_permutation:  # the graph's own ops do it
            return
        mesh, top_k = self.sharded.mesh, self.sharded.graph.sizes.get("top_k", 1)
        has_ep = any(EXPERT in logical for logical in mesh.logical_axes)
        kernel = experts.permutation(self.spec, top_k, has_ep)
        task = Kernel(op_of(first), kernel, self.is_uneven)
        name = f"{first.node.name} (permutation)"
        for phase in (Phase.FORWARD, Phase.BACKWARD)[: 1 + first.instance.has_backward]:
            host = experts.routing_host(self.spec, phase == Phase.FORWARD)
            yield Work(name, "dispatch", phase, Lane.OTHER, task, owner, host=host)

    def _accumulation(self, matmul: Compute, owner: int) -> Iterator[Work]:
        train, is_trained = self.spec.train, matmul.instance.call.operands[1].requires_grad
        if is_trained and self.spec.framework.fuses_accumulation:
            kernel = experts.Accumulation(torch_dtype(train.grad_dtype or train.dtype))
            name, task = f"{matmul.node.name} (accumulation)", Kernel(op_of(matmul), kernel)
            yield Work(name, "expert", Phase.BACKWARD, Lane.OTHER, task, owner, host=Host(0))

    def _gradient_sums(self, segment: Segment, owner: int) -> Iterator[Work]:
        name = f"{segment.block.name}." if segment.block else ""
        host = host_of(self.spec, "other", bool(segment.block))
        for tensor in self.liveness.summed_gradients(segment):
            task, label = GradientSum(tensor_of(self.sharded, tensor)), f"{name}(sum of gradients)"
            yield Work(label, "other", Phase.BACKWARD, Lane.OTHER, task, owner, host=host)

    def _on_busiest(self, role: Role) -> bool:
        return self.is_uneven and role == "expert"
