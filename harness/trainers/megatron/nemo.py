"""Read a NeMo log or config. Its keys are put as Megatron's flags, and read as those are."""

import re
from collections.abc import Mapping
from dataclasses import replace
from statistics import median
from typing import Any

from harness.tabular.files import Refusal
from harness.tabular.saved import SavedFile
from harness.trainers.megatron.arguments import Arguments, Given, from_attributes
from harness.trainers.megatron.flags import FLAGS
from harness.trainers.megatron.log import logged_device
from harness.trainers.megatron.stated import stated
from harness.trainers.reading import Observed, Reading

_START, _TIME = "* Experiment configuration *", "train_step_timing in s"
_MAX_CONFIG_BYTES = 2**22
_WARM_UP = 5  # a time is the mean of this many steps, so the first step lingers in as many
# Any other key under `model` has the name of Megatron's argument.
_RENAMED = {
    "model.override_vocab_size": "padded_vocab_size",
    "model.bias": "add_bias_linear",
    "model.qkv_bias": "add_qkv_bias",
    "model.rotary_percentage": "rotary_percent",
    "model.scale_positional_embedding": "use_rope_scaling",
    "model.num_moe_experts": "num_experts",
    "model.ub_tp_comm_overlap": "tp_comm_overlap",
    "model.activations_checkpoint_granularity": "recompute_granularity",
    "model.activations_checkpoint_method": "recompute_method",
    "model.activations_checkpoint_num_layers": "recompute_num_layers",
    "model.use_flash_attention": "use_flash_attn",
    "model.fsdp": "use_torch_fsdp2",
    "model.fp8_params": "fp8_param_gather",
    "model.optim.overlap_grad_sync": "overlap_grad_reduce",
    "model.optim.overlap_param_sync": "overlap_param_gather",
    "model.data.reset_attention_mask": "reset_attention_mask",
    "model.tokenizer.type": "tokenizer_type",
    "trainer.max_steps": "train_iters",
}
_IDLE = {"model.fp8_hybrid", "model.fp8_e4m3"}  # only `fp8` switches it on
_STEP = re.compile(
    rf"global_step ?[:=] ?(\d[\d.e+]*)(?:(?!global_step).)*?{_TIME} ?[:=] ?(\d+(?:\.\d*)?)"
)


def read_nemo_log(file: SavedFile) -> Reading | None:
    title = next(file.spans(_START), None)
    config = _logged_config(file, title[0]) if title else {}
    if not ((times := _times(file)) or "model.hidden_size" in config):
        return None
    reading = Reading("", {"train": {"framework": "megatron"}})
    if "model.hidden_size" in config:
        vocab = next(file.matches("Padded vocab_size", re.compile(r"vocab_size: (\d+),")), None)
        if vocab and not config.get("model.override_vocab_size", Given()).text.isdigit():
            config["model.override_vocab_size"] = Given(vocab[1])
        reading = read_config(file, config, {"mesh.device": logged_device(file)})
    plan = reading.tables.get("plan", {})
    counted = re.compile(r"precise model parameters on device: (\d{1,18})")
    found = next(file.matches("precise model parameters", counted), None)
    is_whole = plan.get("tp") == plan.get("ep", 1) == 1 and plan.get("zero", 0) < 2
    times = times[_WARM_UP:]
    observed = Observed(
        step_s=median(times) if times else None,
        params=int(found[1]) if found and is_whole else None,  # tp's ranks repeat some
    )
    notes = [] if times else [f"The log has no step after the first {_WARM_UP}, which warm up."]
    return replace(reading, kind="a NeMo log", observed=observed, notes=(*notes, *reading.notes))


def read_config(file: SavedFile, config: Mapping[str, Given], others: dict[str, Any]) -> Reading:
    """`config` is by dotted key, and so are `others`, which are keys of a spec."""

    def text(key: str) -> str:
        return config.get(key, Given()).text.lower()

    named = {key: key.removeprefix("model.") for key in config if re.fullmatch(r"model\.\w+", key)}
    named = {key: name for key, name in (named | _RENAMED).items() if key in config.keys() - _IDLE}
    activation, optimizer = text("model.activation"), text("model.optim.name")
    has_engine = "true" in (text("model.transformer_engine"), text("model.mcore_gpt"))
    implied = {
        "bf16": "bf16" in text("trainer.precision"),
        "fp16": text("trainer.precision").startswith("16"),
        "swiglu": "swiglu" in activation,
        "quick_geglu": activation.endswith(("geglu", "reglu")),
        "squared_relu": activation == "squared-relu",
        "group_query_attention": text("model.num_query_groups").isdigit(),
        "untie_embeddings_and_output_weights": (
            text("model.share_embeddings_and_output_weights") == "false"
        ),
        "use_distributed_optimizer": "distributed" in optimizer,
        "grad_reduce_in_bf16": text("model.optim.grad_sync_dtype") == "bf16",
        "optimizer": "sgd" if optimizer == "sgd" else None,
        "transformer_impl": None if has_engine else "local",
    }
    attributes = [(name, config[key]) for key, name in named.items()]
    given = from_attributes([*attributes, *((n, Given(str(v))) for n, v in implied.items())])
    if not text("trainer.max_steps").isdigit():  # it is -1 where epochs end the run
        given.pop("--train-iters", None)
    nodes, node_size = (
        int(value) if re.fullmatch(r"[1-9]\d{0,8}", value := text(f"trainer.{key}")) else None
        for key in ("num_nodes", "devices")
    )
    mesh = {"mesh.nodes": node_size and nodes, "mesh.devices_per_node": node_size}
    args = Arguments(file.path, given, FLAGS, nodes and node_size and nodes * node_size)
    return stated("a NeMo config", args, mesh | others, is_typed=False)


def _logged_config(file: SavedFile, start: int) -> dict[str, Given]:
    """The logger indents the YAML by four. Other ranks' lines may lie within it."""
    lines, first = file.part(start, start + _MAX_CONFIG_BYTES).log_lines(), file.line_at(start)
    margin = max(len(next(lines)[1].partition("*")[0]) - 4, 0)  # what is left of a prefix
    config: dict[str, Given] = {}
    parents: list[tuple[int, str]] = []
    has_ended = False
    for number, line in lines:
        if entry := re.fullmatch(r"( {4,})(\w+):(?: (.*))?", line[margin:]):
            depth = len(entry[1])
            parents = [parent for parent in parents if parent[0] < depth] + [(depth, entry[2])]
            key, value = ".".join(name for _, name in parents), (entry[3] or "").strip("'")
            has_ended = has_ended and not (key.startswith("model.") and key.count(".") == 1)
            doubt = f"{key} is {value}" if "${" in value else ""
            config.setdefault(key, Given(value, first + number - 1, doubt))
        elif re.match(r"\S", line[margin:]):
            has_ended = True
    if not has_ended:
        remedy = "Give the whole log, or the config."
        raise Refusal("the log ends within NeMo's configuration", remedy).at(file.path, first)
    return config


def _times(file: SavedFile) -> list[float]:
    """One for each step. A progress bar rounds them, so the longest text of each is taken."""
    texts: dict[float, str] = {}
    for found in file.matches(_TIME, _STEP):
        if re.fullmatch(r"\d+\.?\d*(e\+\d+)?", found[1]):
            texts[float(found[1])] = max(texts.get(float(found[1]), ""), found[2], key=len)
    if texts:
        return [float(texts[step]) for step in sorted(texts)]
    listed = file.matches(_TIME, re.compile(rf"{_TIME} ?[:=] ?(\[[\d., ]+\]|\d+\.\d+)"))
    return [float(time) for found in listed for time in re.findall(r"\d+\.?\d*", found[1])]
