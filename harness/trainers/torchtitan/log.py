"""Read torchtitan's log. Its opening lines become the keys of a TOML, and are read as those."""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import prod
from statistics import median
from typing import Any

from harness.spec.fields import MAX_LAYERS
from harness.tabular.files import Refusal
from harness.tabular.saved import SavedFile
from harness.trainers.config_files import is_json_object, shipped_device
from harness.trainers.config_keys import Config, flattened
from harness.trainers.reading import Observed, Reading
from harness.trainers.torchtitan import keys, model, parallelism
from harness.trainers.torchtitan.job import job_reading, shipped_flavor
from harness.trainers.torchtitan.sizes import described_by

_N = r"([1-9]\d{0,11})"
# Each ends in text, so that a line which is cut short or broken by another rank's does not match.
_STEP = re.compile(
    r"(?<!validate )step: *(\d{1,12}) +loss: *\S+ +(?:grad_norm: *\S+ +)?"
    r"memory: *(\d{1,6}\.\d+)GiB\S* +[tw]ps: *(\d[\d,]{0,15}) +(?:tflops|mfu)"
)
_LINES = {
    "mesh": r"Building device mesh with parallelism: (pp=\d+(?:, \w+=\d+)*, ep=\d+(?:, etp=\d+)?)",
    "old_mesh": r"Building \d-D device mesh with \[([\w', ]*)\], \[([\d, ]{0,80})\]",
    "device": r"(?:CUDA|GPU|XPU) capacity: (.{1,80}?)(?: \(\d+\))? with [\d.]+GiB",
    "model": r"Building (\w+) ([\w.-]+?) ?with (?:\{|\w+Args\((.*)\))",
    "params": r"Model (\S+) (?:(\S+) )?size: ([\d,]{1,20}) total parameters",
    "batch": rf"local batch size {_N}, global batch size {_N},.{{0,60}}? sequence length {_N},",
    "tokens": rf"{_N} tokens per DP rank, {_N} tokens per train step,.{{,60}}? length {_N},",
    "schedule": rf"Using pipeline schedule (\w+) with {_N} microbatches(?: and {_N} stages)?",
    "recompute": r"Applied (\w+) activation checkpointing",
    "remat": r"Applied (\w*)ActivationRematConfig to",
    "compile": r"Compiling each TransformerBlock",
    "offload": r"Applied CPU Offloading",
    "async_tp": r"Async TP is enabled|Async Tensor Parallelism",
    "deepep": r"Applying DeepEP",
    "float8": r"Float8 (?:tensorwise scaled )?training active(?: with recipe (\w+))?",
    "mx": r"MX training active|Converted Linear layers to MXFP8Linear",
    "fp32": r"Mixed precision training is disabled",
    "start": r"Training starts at step",
}
_PATTERNS = {name: re.compile(pattern) for name, pattern in _LINES.items()}
_ANY_LINE = re.compile("|".join(_LINES.values()))
_STAGE = re.compile(r"is building stage_idx (\d{1,5}) with modules \[([^\]]*)\]")
_ARGUMENT = re.compile(r'\s*"(\w+)": ("\w*"|[\w.+-]{1,30}),?')
_DEGREES = {
    "dp_replicate": parallelism.REPLICATE,
    "dp_shard": parallelism.SHARD,
    "cp": "parallelism.context_parallel_degree",
    "tp": "parallelism.tensor_parallel_degree",
    "pp": "parallelism.pipeline_parallel_degree",
    "ep": "parallelism.expert_parallel_degree",
    "etp": "parallelism.expert_tensor_parallel_degree",
}
_SWITCHES = {"compile": "compile.enable", "offload": keys.OFFLOAD, "async_tp": keys.ASYNC_TP}
# What a log does not tell unless it prints the config. Any file that does tell holds over these.
_ASSUMED = {parallelism.RESHARD: "default", keys.OPTION: "op"}
_ASSUMPTIONS = {
    "zero": "torchtitan's log does not tell ZeRO-2 from 3. Without its TOML, its default is taken.",
    "recompute": (
        "torchtitan's log does not tell whether selective recompute is by op or by layer. Without "
        "its TOML, it is taken to be by op."
    ),
}
_MAX_CONFIG_LINES = 2000


@dataclass
class _Run:
    """What the lines of one start of the trainer say."""

    lines: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # the groups of `_LINES`
    arguments: dict[str, Any] = field(default_factory=dict)  # the model's
    config: dict[str, Any] = field(default_factory=dict)  # under job.print_config
    stage_layers: dict[int, int] = field(default_factory=dict)  # of the ranks that log
    # By step, each rank's memory in GiB and its tokens a second.
    steps: dict[int, set[tuple[float, int]]] = field(default_factory=lambda: defaultdict(set))


def read_log(file: SavedFile) -> Reading | None:
    if is_json_object(file) or not file.has("[titan]", "tps:", "wps:", " device mesh with "):
        return None
    run = _last_run(file)
    if not (run.steps or run.config or run.lines.keys() & {"mesh", "old_mesh", "batch", "tokens"}):
        if not any(line.startswith("[titan] ") for _, line in file.log_lines()):
            return None
        cause = "this torchtitan log has neither the job's layout nor a step"
        raise Refusal(cause, "Give the whole log of a run that trained.").at(file.path)
    values = run.config | dict(_degrees(run)) if run.config else dict(_values(run))
    config = Config(file, "torchtitan", keys.KEYS, values, has_defaults=bool(run.config))
    reading = job_reading("a torchtitan log", config, described := _model(run))
    tables, notes = reading.tables, list(reading.notes)
    assumed = {}
    if not run.config:
        stated = tables.get("plan", {})
        usual = job_reading("", replace(config, values=_ASSUMED | values), described).tables
        for key in usual.get("plan", {}).keys() - stated.keys():
            assumed[f"plan.{key}"] = usual["plan"][key], _ASSUMPTIONS[key]
        if "pp" in stated:
            stated |= _stages(run, stated["pp"], tables.get("model", {}).get("layers"))
    if "fp32" in run.lines:
        tables["train"]["dtype"] = "fp32"
    if name := run.lines.get("device", [None])[0]:
        if mesh := shipped_device(name):
            tables["mesh"] = mesh
        else:
            notes.append(f"The log's GPU, {name!r}, is not one that harness ships.")
    observed = _observed(run, tables["train"], reading.devices)
    if not observed.tokens_per_s_per_device:
        notes.append("The torchtitan log has no step after its first, so it gives no step time.")
    return replace(
        reading,
        observed=observed,
        unmodelled=reading.unmodelled if run.config else (),
        notes=tuple(notes),
        assumed=dict(sorted(assumed.items())),
    )


def _last_run(file: SavedFile) -> _Run:
    """A requeued job's log holds several runs. The last one that made steps is read."""
    earlier, run, printed = None, _Run(), list[str]()
    for _, line in file.log_lines():
        has_started = run.steps or "start" in run.lines
        if has_started and ("Starting job: " in line or " device mesh with " in line):
            earlier, run = run if run.steps else earlier, _Run()
        if "step:" in line:
            for step, memory, rate in _STEP.findall(line):
                run.steps[int(step)].add((float(memory), int(rate.replace(",", ""))))
        if line.endswith("Running with configs: {"):
            printed = ["{"]
        elif 0 < len(printed) < _MAX_CONFIG_LINES:
            printed.append(line)
            if line == "}":
                run.config, printed = _printed_config(printed) or run.config, []
        if "model" in run.lines and (argument := _ARGUMENT.fullmatch(line)):
            with suppress(ValueError):
                run.arguments[argument[1]] = json.loads(argument[2])
        for index, modules in _STAGE.findall(line):
            run.stage_layers[int(index)] = modules.count("layers.")
        if _ANY_LINE.search(line):
            found = {name: pattern.search(line) for name, pattern in _PATTERNS.items()}
            run.lines |= {name: match.groups() for name, match in found.items() if match}
    return run if run.steps else earlier or run


def _printed_config(lines: list[str]) -> dict[str, Any]:
    """Nothing if other ranks' lines broke into it, or if it is 0.4's, which has other keys."""
    try:
        tables = json.loads("".join(lines))
    except (ValueError, RecursionError):
        return {}
    if "job" not in tables:
        return {}
    return {keys.RENAMED.get(name, name): value for name, value in flattened(tables).items()}


def _model(run: _Run) -> dict[str, Any] | str:
    name, flavor, _ = run.lines.get("model") or run.lines.get("params") or (None, None, None)
    printed = run.lines["model"][2] if "model" in run.lines else None
    arguments = dict(run.arguments)
    for key, text in re.findall(r"(\w+)=('\w*'|[\w.+-]{1,30})", printed or ""):  # as in older logs
        with suppress(ValueError, SyntaxError):
            arguments[key] = ast.literal_eval(text)
    if not flavor:
        return "the log does not give its sizes"
    return (model.flavors(name) and described_by(arguments)) or shipped_flavor(name, flavor)


def _degrees(run: _Run) -> Iterator[tuple[str, int]]:
    if "mesh" in run.lines:
        degrees = {
            axis: int(size) for axis, size in re.findall(r"(\w+)=(\d{1,9})", *run.lines["mesh"])
        }
    elif "old_mesh" in run.lines:
        names, sizes = (re.findall(r"\w+", text) for text in run.lines["old_mesh"])
        degrees = dict(zip(names, map(int, sizes), strict=False))
        # It has been "dp", and two axes of which the experts use one.
        shards = (size for axis, size in degrees.items() if re.match("dp$|dp_shard", axis))
        degrees["dp_shard"] = prod(shards)
        if "dp_shard_in_ep" in degrees:
            degrees["ep"] = degrees["dp_shard_in_ep"] * degrees.get("cp", 1)
            degrees["etp"] = degrees.get("tp", 1)
    else:
        return
    yield from ((key, degrees.get(axis, 1)) for axis, key in _DEGREES.items())


def _values(run: _Run) -> Iterator[tuple[str, Any]]:
    """The keys of the TOML that the lines give."""
    lines = run.lines
    yield from _degrees(run)
    if sizes := lines.get("batch") or lines.get("tokens"):
        local, whole, seq = map(int, sizes)
        if "tokens" in lines:
            local, whole = local // seq, whole // seq
        yield from zip(
            (keys.LOCAL_BATCH, keys.GLOBAL_BATCH, keys.SEQ), (local, whole, seq), strict=True
        )
        if "schedule" in lines:
            yield keys.PP_MICRO_BATCH, local // int(lines["schedule"][1])
    if "schedule" in lines:
        yield parallelism.SCHEDULE, lines["schedule"][0]
    # Where the log has both ends of the trainer's start, what it does not mention is off.
    is_whole = bool(sizes and lines.keys() & {"mesh", "old_mesh"})
    if "remat" in lines:
        yield keys.MODE, "full" if lines["remat"][0] == "Full" else "selective"
        yield keys.OPTION, "op"
    elif "recompute" in lines or is_whole:
        yield keys.MODE, lines.get("recompute", ["none"])[0]
    for name, key in _SWITCHES.items():
        if name in lines or is_whole:
            yield key, name in lines
    yield "compile.components", ["model", "loss"]
    if "deepep" in lines:
        yield keys.BACKEND, "deepep"
    if converters := [name for name in ("float8", "mx") if name in lines]:
        yield "model.converters", converters
        yield "quantize.linear.float8.recipe_name", lines.get("float8", [None])[0] or "tensorwise"


def _stages(run: _Run, pp: int, layers: int | None) -> dict[str, Any]:
    """vpp and the stages' layers. Only the ranks that log say what theirs hold."""
    count = int(run.lines.get("schedule", [0] * 3)[2] or 0)
    if not 0 < count <= MAX_LAYERS or count % pp:
        return {}
    stages = [run.stage_layers.get(index) for index in range(count)]
    if layers and None in stages:
        left = layers - sum(filter(None, stages))
        usual = parallelism.default_stages(layers, count) or []
        if stages.count(None) == 1 and left >= 0:
            stages[stages.index(None)] = left
        elif usual and all(own in (None, other) for own, other in zip(stages, usual, strict=True)):
            stages = [*usual]
    return {"vpp": count // pp} | ({} if None in stages else {"stage_layers": stages})


def _observed(run: _Run, train: dict[str, Any], devices: int | None) -> Observed:
    """A run's first line covers its warm-up. Each later one is a mean since the line before."""
    steps = sorted(run.steps)
    warm = steps[1:] if steps and (steps[0] <= 1 or "start" in run.lines) else steps
    rates = [median(rate for _, rate in run.steps[step]) for step in warm]
    rate = (rates and median(rates)) or None
    peak = max((gib for step in warm or steps for gib, _ in run.steps[step]), default=None)
    tokens = train.get("global_batch", 0) * train.get("seq", 0)
    step_s = tokens / (rate * devices) if tokens and rate and devices else None
    params = run.lines.get("params") and int(f"0{run.lines['params'][2].replace(',', '')}")
    return Observed(step_s, rate, peak, "reserved" if peak else None, params or None)
