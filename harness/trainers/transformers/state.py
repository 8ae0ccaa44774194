"""The step time and the batch in a `trainer_state.json`. Read from transformers 5.27."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import ceil
from statistics import median
from typing import Annotated

from pydantic import BaseModel, Field

from harness.spec.fields import Size
from harness.tabular.saved import SavedFile
from harness.trainers.config_files import is_json_object, parsed_json
from harness.trainers.config_keys import checked
from harness.trainers.reading import Observed, Reading, Tables

_ROUNDING = 5e-4  # its rates have three decimals
_Amount = Annotated[float, Field(ge=0, le=1e15)]
_NO_TIME = (
    "The trainer_state.json has no train_runtime, so it gives no step time. Trainer writes one "
    "when training ends, and at every log under include_num_input_tokens_seen."
)
_WHOLE_RUN = (
    "The step time is train_runtime / steps, so it includes warm-up, evaluation and saving. For "
    "a run that was resumed, it may be too short."
)


class _Entry(BaseModel, extra="allow"):
    step: _Amount = 0
    train_runtime: _Amount = 0  # since training began or resumed
    train_steps_per_second: _Amount | None = None  # only in the entry that closes a run
    train_samples_per_second: _Amount = 0

    @property
    def is_evaluation(self) -> bool:
        return any(key.startswith("eval_") for key in self.model_extra or ())


class _State(BaseModel):
    log_history: list[_Entry]
    max_steps: float = 0
    epoch: _Amount | None = None
    train_batch_size: Size | None = None  # of one process, without accumulation


def read_state(file: SavedFile) -> Reading | None:
    is_state = is_json_object(file) and file.has('"log_history"', '"is_hyper_param_search"')
    if not is_state or file.has('"traceEvents"'):
        return None
    state: _State = checked(file, "", parsed_json(file), _State)
    tables: Tables = {"train": {"framework": "transformers"}}
    if micro := state.train_batch_size:
        tables["plan"] = {"micro_batch": micro}
    closing = [entry for entry in state.log_history if entry.train_steps_per_second is not None]
    last = closing[-1] if closing and closing[-1].train_runtime and closing[-1].step else None
    step_s, notes = None, [_NO_TIME]
    if steady := list(_steady_steps_s(state.log_history)):
        step_s, notes = median(steady), []
    elif last:
        step_s, notes = (
            last.train_runtime / min(_counted_steps(state, last), last.step),
            [_WHOLE_RUN],
        )
    least, most = _batch_range(state, last) if last else (0, 0)
    unit = micro or 1
    if least and (batch := _rounded_up(least, unit)) + unit > most:
        tables["train"]["global_batch"] = batch

    def given_devices(devices: int) -> Tables:
        return {"train": {"global_batch": _rounded_up(least, unit * devices)}} if least else {}

    observed = Observed(step_s)
    kind = "a trainer_state.json"
    return Reading(kind, tables, None, observed, notes=tuple(notes), given_devices=given_devices)


def _steady_steps_s(history: Sequence[_Entry]) -> Iterator[float]:
    """The mean step between each two logs. Intervals with an evaluation go if any others remain."""
    logs = [e for e in history if e.train_runtime and e.train_steps_per_second is None]
    evaluated = {entry.step for entry in history if entry.is_evaluation}
    intervals = [
        (before, after)
        for before, after in pairwise(entry for entry in logs if not entry.is_evaluation)
        if after.step > before.step and after.train_runtime > before.train_runtime
    ]
    plain = [
        (before, after)
        for before, after in intervals
        if not any(before.step <= step < after.step for step in evaluated)
    ]
    for before, after in plain or intervals:
        yield (after.train_runtime - before.train_runtime) / (after.step - before.step)


def _counted_steps(state: _State, closing: _Entry) -> float:
    """The steps that the closing rates count, which a resumed or a stopped run makes unclear."""
    runtime, rate = closing.train_runtime, closing.train_steps_per_second or 0
    candidates = (steps for steps in (closing.step, state.max_steps) if steps > 0)
    fitting = (steps for steps in candidates if abs(steps / runtime - rate) <= 2 * _ROUNDING)
    return next(fitting, rate * runtime or closing.step)


def _batch_range(state: _State, closing: _Entry) -> tuple[float, float]:
    """Bounds on the global batch. The rates give its mean, and an epoch's last may be short."""
    steps, rate = _counted_steps(state, closing), closing.train_samples_per_second
    if rate <= _ROUNDING:
        return 0, 0
    is_exact = steps in (closing.step, state.max_steps)
    steps_error = 1e-4 if is_exact else _ROUNDING * closing.train_runtime / steps
    error = _ROUNDING / rate + steps_error
    mean = rate * closing.train_runtime / steps
    in_epoch = closing.step / state.epoch if state.epoch else 0
    is_whole = (
        abs(mean - round(mean)) <= mean * error and round(mean) % (state.train_batch_size or 1) == 0
    )
    short = in_epoch / (in_epoch - 1) if in_epoch > 1 and not is_whole else 1
    return max(mean * (1 - error), 1), mean * (1 + error) * short


def _rounded_up(value: float, unit: int) -> int:
    return ceil(value / unit) * unit
