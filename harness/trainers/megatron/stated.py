"""A run's arguments as a spec's tables, through the tables that write the exports."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from harness.trainers.megatron import combined, flags, model_flags
from harness.trainers.megatron.arguments import Arguments, Flag, Flags, NeedsDevices, Undecided
from harness.trainers.megatron.unmodelled import lacked_parts, unmodelled
from harness.trainers.reading import Reading, Tables

# They change no step, so a run is diagnosed without them.
_OPTIONAL = "model.eps model.rope_base model.rope_scaling model.aux_loss_coeff train.tokens plan.dp"


def stated(kind: str, args: Arguments, others: Mapping[str, Any], is_typed: bool = True) -> Reading:
    """`others` has what the file gives besides flags, by dotted key.

    `is_typed` says that someone chose each flag. A log shows all that there are.
    """
    values, unknown, later = {"train.framework": "megatron"}, {}, {}
    for key, read in _readers(args, is_typed).items():
        try:
            values[key] = read(args)
        except Undecided as why:
            unknown[key] = str(why)
        except NeedsDevices:
            later[key] = read
    if lacked := _settled(lambda: list(lacked_parts(args))):
        values = {key: value for key, value in values.items() if not key.startswith("model.")}
        unknown = {key: why for key, why in unknown.items() if not key.startswith("model.")}
        unknown["model"] = f"no family has {', or '.join(dict.fromkeys(lacked))}"

    def given_devices(devices: int) -> Tables:
        known = replace(args, devices=devices)
        return tables_of({key: _settled(partial(read, known)) for key, read in later.items()})

    has_documents = "train.doc_len" in others
    return Reading(
        kind,
        tables_of(values | dict(others)),
        args.devices,
        unmodelled=tuple(
            flag
            for flag in unmodelled(args, is_typed)
            if not (has_documents and flag == "--dataloader-inter-document-masking")
        ),
        unknown={key: why for key, why in unknown.items() if key not in _OPTIONAL.split()},
        notes=tuple(_notes(args, values)),
        given_devices=given_devices,
        is_fork=bool(args.found("--deepspeed")),
    )


def tables_of(values: Mapping[str, Any]) -> Tables:
    tables: Tables = {}
    for key, value in values.items():
        table, _, name = key.partition(".")
        if value is not None:
            tables.setdefault(table, {})[name] = value
    return tables


def _readers(args: Arguments, is_typed: bool) -> dict[str, Callable[[Arguments], Any]]:
    def read(name: str, flag: Flag, args: Arguments) -> Any:
        return flag.read(args[name], args)

    readers: dict[str, Callable[[Arguments], Any]] = {"model.family": _family}
    readers |= {f.key: partial(read, name, f) for name, f in _applying(args).items() if f.key}
    return readers if is_typed else readers | {"plan.dp": combined.stated_dp}


def _applying(args: Arguments) -> Flags:
    """The tables for this kind of model. Where that is in doubt, those of the flags in sight."""

    def holds(name: str, test: Callable[[], bool]) -> bool:
        return bool(args.found(name)) and _settled(test) is not False

    score = "--moe-router-score-function"
    has_experts = holds("--num-experts", lambda: model_flags.has_experts(args))
    is_latent = holds("--multi-latent-attention", lambda: args["--multi-latent-attention"])
    is_grouped = holds(score, lambda: args[score] != "softmax")
    return {
        **(flags.model_tables(is_latent, has_experts, is_grouped) | model_flags.ROPE),
        **(flags.LAYOUT | flags.FULL_RECOMPUTE | flags.RECIPE),
        **(flags.DISPATCH if has_experts else {}),
    }


def _family(args: Arguments) -> str:
    list(lacked_parts(args))  # for as long as that is in doubt, so is the family
    if model_flags.has_experts(args):
        return "moe"
    is_masked = args["--bert-no-binary-head"] or args["--tokenizer-type"].startswith("bert")
    if is_masked or "bert" in args.program:
        return "bert"
    return "llama" if args["--swiglu"] or args["--quick-geglu"] else "gpt"


def _notes(args: Arguments, values: Mapping[str, Any]) -> Iterator[str]:
    lacking = [name for name, f in _applying(args).items() if f.is_timed and not args.found(name)]
    with suppress(Undecided):
        has_dp_overlap = args["--overlap-grad-reduce"]
        expected = {
            "--fp8-param-gather": combined.has_fp8(args),
            "--overlap-grad-reduce": values.get("train.overlap") == "all",
            "--overlap-param-gather": has_dp_overlap and values.get("plan.zero") == 1,
        }
        lacking += [name for name, is_timed in expected.items() if is_timed and not args[name]]
    if lacking and not args.unseen:
        yield f"Estimates are for a run with {', '.join(lacking)}, which this one lacks."
    has_vocab = args.found("--vocab-size") or args.found("--padded-vocab-size")
    if values.get("model.vocab") and not has_vocab:
        usual = model_flags.USUAL_VOCABS[args["--tokenizer-type"]]
        yield (
            f"The vocabulary is taken to be this kind of tokenizer's usual {usual:,} tokens: "
            "--set model.vocab=N."
        )
    if values.get("model.experts") and values.get("model.bias"):
        yield "The experts' biases are left out of the estimate."


def _settled(read: Callable[[], Any]) -> Any:
    """None for a value that is in doubt."""
    with suppress(Undecided):
        return read()
    return None
