"""The tables of a spec. A key is listed here only once it has an effect."""

from collections.abc import Mapping
from math import ceil, isqrt, prod
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, get_args

from pydantic import Field, PrivateAttr, create_model

from harness.errors import InputError
from harness.spec.fields import (
    MAX_AXES,
    MAX_BUDGET_S,
    MAX_LAYERS,
    Devices,
    Dtype,
    Duration,
    Layers,
    Lower,
    Name,
    OneOrMore,
    Ops,
    Rate,
    Shape,
    Shard,
    Size,
    Table,
    Tokens,
    TrainDtype,
    checked_budget,
    duration_s,
)
from harness.spec.framework import (
    Attention,
    CudaGraphs,
    Dispatcher,
    Fp8Recipe,
    Framework,
    Module,
    OptimizerState,
    Overlap,
    declared_framework,
    on_deepspeed,
    shipped_frameworks,
)
from harness.spec.knobs import KNOBS
from harness.spec.source import Key, Problem, Source

Impl = Literal["eager", "triton", "compile"]
DeclaredRole = Literal[
    "mixer", "up_projection", "mlp", "router", "dispatch", "expert", "shared_expert", "head"
]
Role = DeclaredRole | Literal["matmul", "other"]


class InputSpec(Table):
    shape: Shape
    dtype: Dtype | None = None  # by default, train.dtype
    shard: Shard = {}
    parameter: bool = False
    requires_grad: bool | None = None  # true for floating-point tensors


class OpSpec(Table):
    name: Name
    op: Name
    inputs: list[Any] = []
    args: dict[str, Any] = {}
    shard: dict[str, Shard] = {}  # of a module's parameters, by their names
    role: DeclaredRole | None = None  # default: `OpKind.role`


class BlockSpec(Table):
    name: Name
    count: Layers
    input: Name
    output: Name
    ops: Annotated[Ops[OpSpec], Field(min_length=1)]
    parameters: dict[str, InputSpec] = {}  # each repeat has its own
    shard: Shard | None = None  # of the tensor that passes from repeat to repeat


class GraphSpec(Table):
    """A graph as it is written. A model family expands to one of these."""

    inputs: dict[str, InputSpec] = {}
    ops: Ops[OpSpec] = []
    blocks: list[BlockSpec] = []


class Sizes(Table):
    layers: Layers | None = None
    hidden: Size | None = None
    heads: Size | None = None
    kv_heads: Size | None = None
    head_dim: Size | None = None
    ffn: Size | None = None
    vocab: Size | None = None
    experts: Size | None = None
    top_k: Size | None = None
    tied_embeddings: bool | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    max_positions: Size | None = None
    qk_norm: bool | None = None
    eps: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    rope_base: Rate | None = None
    rope_scaling: dict[str, str | bool | int | float | list[float]] | None = None
    aux_loss_coeff: Annotated[float, Field(ge=0, le=1)] | None = None
    norm: Literal["rms_norm", "layer_norm"] | None = None
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"] | None = None
    bias: bool | None = None
    qkv_bias: bool | None = None
    attention_dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    positions: Annotated[int, Field(ge=0, le=2**31)] | None = None
    rotary_share: Annotated[float, Field(ge=0, le=1)] | None = None
    window: Size | None = None
    full_pattern: Annotated[list[bool], Field(max_length=MAX_LAYERS)] | None = None
    dense_layers: Annotated[int, Field(ge=0, le=MAX_LAYERS)] | None = None
    dense_ffn: Size | None = None
    shared_experts: Annotated[int, Field(ge=0, le=2**31)] | None = None
    router: Literal["softmax_router", "grouped_router"] | None = None
    expert_groups: Size | None = None
    top_groups: Size | None = None
    normalized_top_k: bool | None = None
    routed_scale: Rate | None = None
    q_rank: Size | None = None
    kv_rank: Size | None = None
    rotary_dim: Size | None = None
    value_dim: Size | None = None


class ModelSpec(GraphSpec, Sizes):
    name: Name | None = None  # by default, the spec's file name
    family: Lower | None = None
    preset: Name | None = None
    hf_config: Annotated[str, Field(min_length=1)] | None = None  # a path, a hub id, or JSON
    exported: Name | None = None
    module: Name | None = None
    mtp_layers: Annotated[int, Field(ge=0, le=16)] = 0

    @property
    def sizes(self) -> dict[str, Any]:
        return self.model_dump(include=set(Sizes.model_fields), exclude_none=True)


class CategorySpec(Table):
    like: Name
    ops: OneOrMore[Name]


class SweepSpec(Table):
    op: Name | None = None  # or a fused region
    reference: Name | None = None  # the user's function, in place of an op
    random: bool = False  # whether the reference draws random numbers
    inputs: list[Any] = []
    grid: dict[str, OneOrMore[Any]] = {}
    args: dict[str, Any] = {}
    dtype: OneOrMore[Dtype] | None = None  # by default, train.dtype
    impls: dict[str, Name] = {}


class LoraSpec(Table):
    rank: Size
    targets: OneOrMore[Name] | None = None  # by default, every projection


class TrainSpec(Table):
    seq: Size | None = None  # by default, the family's
    global_batch: Size | None = None  # by default, one sequence a device
    dtype: TrainDtype = "bf16"
    optimizer: Literal["adamw", "adamw_8bit", "muon", "sgd"] = "adamw"
    kernels: Impl | None = None  # by default, the fastest for each region
    compiled: bool = False
    attention: Attention | None = None  # by default, the kernel of the device's profile
    overlap: Overlap = "dp"
    framework: Name = "other"
    zero_engine: Literal["fsdp", "deepspeed"] | None = None  # by default, `Spec.on_deepspeed`
    tokens: Tokens | None = None
    deadline: Duration | None = None  # for all of `tokens`
    lora: LoraSpec | None = None
    frozen: OneOrMore[Name] | None = None
    base_dtype: Literal["nf4", "mxfp4", "int8", "fp8"] | TrainDtype | None = None  # frozen weights
    matmul_dtype: Literal["fp8"] | None = None
    fp8_recipe: Fp8Recipe = "tensorwise"
    grad_dtype: TrainDtype | None = None  # by default, train.dtype
    loss: Literal["plain", "fused"] = "plain"
    optimizer_state: OptimizerState | None = None  # by default, the trainer's, or else fp32
    double_quant: bool | None = None  # NF4's scales are quantised too; by default, the trainer's
    fused_optimizer: bool | None = None  # by default, the trainer's, or else true
    offload: Literal["none", "optimizer", "weights"] = "none"
    offload_layers: Annotated[int, Field(ge=0, le=MAX_LAYERS)] = 0
    doc_len: Size | None = None  # by default, train.seq
    expert_imbalance: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 1.0
    routing: Literal["real", "balanced", "capacity"] = "real"
    dispatcher: Dispatcher = "alltoall"
    ep_overlap: bool = False
    cuda_graphs: CudaGraphs = "none"

    @property
    def deadline_days(self) -> float | None:
        return duration_s(self.deadline) / 86400 if self.deadline else None

    def steps(self, tokens_per_step: int) -> int | None:
        """The steps of the whole training run, or None if the spec does not give `tokens`."""
        return ceil(self.tokens / tokens_per_step) if self.tokens else None


class MeshOrigin(NamedTuple):
    """Where one of a spec's meshes was written."""

    table: Key = ("mesh",)
    items: Mapping[str, int | str] = {}  # by key: its index in a list, or its name among prices

    @property
    def is_listed(self) -> bool:
        """Whether it is one combination of its table's lists."""
        return any(isinstance(item, int) for item in self.items.values())


class MeshSpec(Table):
    name: Name | None = None  # each of several has one
    device: Name = "local"
    nodes: Devices | None = None
    devices_per_node: Devices | None = None
    nvlink_domain: Devices | None = None  # by default, the device's, or else the node
    axes: Annotated[dict[str, Devices], Field(max_length=MAX_AXES)] | None = None
    inter_node_gbps: Rate | None = None
    fabric: Name | None = None
    usd_per_device_hour: Rate | None = None
    topology: Literal["switched", "ring", "mesh2d", "torus2d"] = "switched"
    grid: Annotated[list[Devices], Field(min_length=2, max_length=2)] | None = None

    @property
    def devices(self) -> int:
        if self.axes:
            return prod(self.axes.values())
        return self.nodes * self.node_size if self.nodes else self.devices_per_node or 1

    @property
    def node_size(self) -> int:
        return self.devices_per_node or 8

    @property
    def columns(self) -> int:
        """The columns of a 2-D topology; 1 for any other.

        Without `grid`, it picks the squarest grid that cuts no axis in two, or else the squarest
        whose nodes are rectangles.
        """
        if self.grid or self.topology not in ("mesh2d", "torus2d"):
            return self.grid[1] if self.grid else 1
        devices, node = self.devices, min(self.node_size, self.devices)
        sizes = [size for size in (self.axes or {}).values() if size > 1]
        widths = [prod(sizes[first:]) for first in range(1, len(sizes))] or [
            width
            for low in range(1, isqrt(devices) + 1)
            for width in (low, devices // low)
            if devices % low == 0 and (width % node == 0 or node % width == 0 or width == devices)
        ]
        return min(widths, key=lambda width: (width + devices // width, -width))

    def domain_size(self, usual: int | None) -> int:
        """The devices that the job has in each NVLink domain: whole hosts, and as many in each."""
        most, host = self.nvlink_domain or usual, self.node_size
        if not most or most <= host:
            return most or host
        if self.devices <= most:
            return max(self.devices, host)
        sizes = range(host, most + 1, host)
        return max((size for size in sizes if self.devices % size == 0), default=host)

    def network_gbps(self, nic_gbps: float) -> float:
        return self.inter_node_gbps or nic_gbps * self.node_size


Architecture = Literal[
    "volta", "turing", "ampere", "ada", "hopper", "blackwell", "cdna2", "cdna3", "cdna4", "rdna"
]


class DeviceSpec(Table):
    like: Name | None = None  # a shipped device, which gives its profile and all that is left out
    architecture: Architecture | None = None
    tflops: Rate | None = None  # without `like`, these three are required
    memory_gib: Rate | None = None
    memory_gb_per_s: Rate | None = None
    link_gb_per_s: Rate = 32.0  # PCIe 4.0 x16, one way
    link_latency_us: Rate = 2.0
    fp8_tflops: Rate | None = None  # it has no FP8
    host_gb_per_s: Rate = 25.0  # PCIe 4.0 x16 as achieved, one way


class CalibrateSpec(Table):
    budget_s: Annotated[float, Field(gt=0, le=MAX_BUDGET_S)] = 60.0
    categories: OneOrMore[str] | None = None
    impls: OneOrMore[Impl] = ["eager", "triton"]


if TYPE_CHECKING:

    class _Pins(Table):
        def __getattr__(self, knob: str) -> list[Any] | None: ...

else:
    _pins = {name: (knob.metadata["pin"] | None, None) for name, knob in KNOBS.items()}
    _Pins = create_model("_Pins", __base__=Table, **_pins)


class PlanSpec(_Pins):
    """The values that the search may give each knob, and the search's own settings."""

    per_op: bool | None = None  # true for a graph that has no tp or pp
    per_op_time_s: Annotated[float, Field(gt=0, le=MAX_BUDGET_S)] = 15.0
    headroom: Annotated[float, Field(ge=0, lt=1)] = 0.08

    @property
    def modules(self) -> tuple[str, ...] | None:
        """`recompute_modules`, which is one set and no list of choices, in a fixed order."""
        pinned = self.recompute_modules or ()
        return tuple(module for module in get_args(Module) if module in pinned) or None


class Spec(Table):
    """A validated spec. Make one with `load_spec`."""

    model: ModelSpec | None = None
    categories: dict[str, CategorySpec] = {}
    sweeps: list[SweepSpec] = []
    train: TrainSpec = TrainSpec()
    mesh: MeshSpec = MeshSpec()  # of several, the first
    devices: dict[str, DeviceSpec] = {}
    frameworks: dict[str, Framework] = {}
    calibrate: CalibrateSpec = CalibrateSpec()
    plan: PlanSpec = PlanSpec()
    _source: Source = PrivateAttr(default_factory=Source)
    _meshes: tuple[MeshSpec, ...] = PrivateAttr(default=())
    _origins: tuple[MeshOrigin, ...] = PrivateAttr(default=(MeshOrigin(),))
    _train_of_preset: frozenset[str] = PrivateAttr(default=frozenset())
    _seeks_remedies: bool = PrivateAttr(default=True)

    @property
    def meshes(self) -> tuple[MeshSpec, ...]:
        return (self.mesh, *self._meshes[1:])

    @property
    def mesh_origins(self) -> tuple[MeshOrigin, ...]:
        return self._origins

    @property
    def seeks_remedies(self) -> bool:
        """Whether to search for what would fit when nothing does, which takes seconds."""
        return self._seeks_remedies

    @property
    def source(self) -> Source:
        return self._source

    @property
    def name(self) -> str:
        return (self.model and self.model.name) or self.source.path.stem

    @property
    def framework(self) -> Framework:
        return on_deepspeed(self._trainer) if self.on_deepspeed else self._trainer

    @property
    def on_deepspeed(self) -> bool:
        """Whether a trainer that can use DeepSpeed does. By default, only for what FSDP lacks."""
        is_needed = self.train.offload == "optimizer" or self.plan.zero == [1]
        is_chosen = self.train.zero_engine == "deepspeed" if self.train.zero_engine else is_needed
        return is_chosen and self._trainer.takes_deepspeed

    @property
    def _trainer(self) -> Framework:
        name = self.train.framework
        if name in self.frameworks:
            return declared_framework(name, self.frameworks[name])
        return shipped_frameworks()[name.lower()]

    @property
    def trainer_fuses(self) -> list[str] | None:
        """Name patterns of our kernels that stand in for the trainer's own fused kernels.

        None if the spec chooses its kernels, or the trainer takes whatever is fastest.
        """
        return self.framework.fuses if self.kernels is None else None

    @property
    def kernels(self) -> Impl | None:
        return self.train.kernels or ("compile" if self.train.compiled else None)

    @property
    def impls(self) -> list[Impl]:
        """The implementations to measure. By default they include the one the spec trains with."""
        implied = self.train.compiled or self.kernels == "compile"
        if implied and "impls" not in self.calibrate.model_fields_set:
            return [*self.calibrate.impls, "compile"]
        return self.calibrate.impls

    def __repr__(self) -> str:
        facts = [f"{len(self.sweeps)} sweep{'s' * (len(self.sweeps) > 1)}"] if self.sweeps else []
        if self.model:
            keys = ("seq", "global_batch", "dtype", "framework")
            facts += (f"{key} {value}" for key in keys if (value := getattr(self.train, key)))
            one_mesh = f"{self.mesh.devices:,} × {self.mesh.device}"
            facts.append(f"{len(self.meshes):,} meshes" if len(self.meshes) > 1 else one_mesh)
        return f"<Spec {self.name!r}: {', '.join(facts)}>"

    __str__ = __repr__

    def with_budget(self, seconds: float) -> "Spec":
        calibrate = self.calibrate.model_copy(update={"budget_s": checked_budget(seconds)})
        return self.model_copy(update={"calibrate": calibrate})

    def states(self, key: str) -> bool:
        """Whether the spec itself sets this key of `[train]`, and not its preset or a default."""
        return key in self.train.model_fields_set - self._train_of_preset

    def with_train(self, **settings: Any) -> "Spec":
        """The spec with these keys of `[train]` changed. The values are not validated."""
        return self.model_copy(update={"train": self.train.model_copy(update=settings)})

    def without_remedies(self) -> "Spec":
        spec = self.model_copy()
        spec._seeks_remedies = False
        return spec

    def error(self, key: Key, cause: str, remedy: str) -> InputError:
        return self.source.error([Problem(key, cause, remedy)])
