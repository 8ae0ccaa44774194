"""Read a script that launches Megatron-LM: its flags, and the mesh that its launcher is given."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from harness.tabular.files import Refusal
from harness.tabular.saved import SavedFile
from harness.trainers.megatron.arguments import Arguments, Given, flag_name, switch
from harness.trainers.megatron.flags import FLAGS
from harness.trainers.megatron.script import commented
from harness.trainers.megatron.shell import Shell
from harness.trainers.megatron.shell_words import unmarked
from harness.trainers.megatron.stated import stated
from harness.trainers.reading import Reading

# The options of torchrun, deepspeed, accelerate, mpirun, srun and sbatch. The first that is known
# holds. Where a launcher starts the ranks, Slurm has one task a node, which says nothing.
_NODES = "--nnodes --num-nodes --num-machines --nodes -N"
_NODE_SIZE = "--nproc-per-node --num-gpus --ntasks-per-node --npernode --gpus-per-node --gres"
_RANKS = "--num-processes -np --np --ntasks -n --gpus"
_TASKS = ("--ntasks-per-node", "--npernode")
_TORCHRUN = re.compile(r"torchrun$|torch.distributed.(run|launch)")
_DIFFERS = "it differs between the runs that the script may start"
_SLURM_VARIABLES = {
    "--nodes": "SLURM_NNODES SLURM_JOB_NUM_NODES",
    "-N": "SLURM_NNODES SLURM_JOB_NUM_NODES",
    "--ntasks": "SLURM_NTASKS SLURM_NPROCS",
    "--ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "--gpus-per-node": "SLURM_GPUS_PER_NODE SLURM_GPUS_ON_NODE",
    "--gres": "SLURM_GPUS_ON_NODE",
}


class _Command(NamedTuple):
    launcher: list[str]  # its words up to Megatron's own
    given: dict[str, Given]
    opaque: list[str]  # the words that are not known, and may stand for flags


def read_launch_script(file: SavedFile) -> Reading:
    text = re.sub(r"[ \t]+$", "", file.text.replace("\xa0", " "), flags=re.MULTILINE)
    batch = _options(" ".join(re.findall(r"^#SBATCH\s+([^#\n]*)", text, re.MULTILINE)).split())
    shell = Shell(
        {
            variable: str(value)
            for option, variables in _SLURM_VARIABLES.items()
            for variable in variables.split()
            if (value := _whole(option, batch.get(option, "")))
        }
    )
    runs, notes = _runs(file, text, shell)
    mesh, devices, unknown = _mesh(runs, batch, shell)
    if text.rstrip().endswith("\\"):
        notes.append("The script ends with a backslash. If it is cut short, flags are missing.")
    if numbers := [f"{name}={value}" for name, value in shell.defaulted.items() if value.isdigit()]:
        others = " and ".join(["the environment", *map(unmarked, shell.sourced[:1])])
        notes.append(
            f"The script's defaults are taken, though {others} may set them: {' '.join(numbers)}."
        )
    opaque = list(dict.fromkeys(word for run in runs for word in run.opaque))
    # An unset variable is taken to hold no flags, unless another file may set it.
    unseen = [shell.doubt(word) for word in opaque if shell.sourced or not shell.is_unset(word)]
    if unseen and shell.sourced:
        unseen[0] += f", and {unmarked(shell.sourced[0])} is not read"
    if not unseen:
        notes += [f"{shell.doubt(word)}, so it is taken to hold no flags." for word in opaque]
    program = " ".join(word.rpartition("/")[2] for word in runs[0].launcher[-1:])
    args = Arguments(file.path, _common(runs, text), FLAGS, devices, program, "".join(unseen[:1]))
    reading = stated("a Megatron launch script", args, commented(text) | mesh)
    return replace(reading, unknown={**reading.unknown, **unknown}, notes=(*notes, *reading.notes))


def _runs(file: SavedFile, text: str, shell: Shell) -> tuple[list[_Command], list[str]]:
    """The commands that are given the model's flags, and notes on flags that reach none."""
    try:
        faulty_line = shell.read(text)
    except Refusal as refusal:
        raise refusal.at(file.path) from None
    except RecursionError:
        raise Refusal("the script is nested too deeply", "Give its log.").at(file.path) from None
    if faulty_line:
        remedy = (
            "Check its quotes and brackets, and that it is whole. A log must reach its arguments."
        )
        raise Refusal("this cannot be read as bash", remedy).at(file.path, faulty_line)
    strays = [words for words in shell.commands if words[0].startswith("--")]
    launches = [words for words in shell.commands if words not in strays]
    if runs := [run for words in launches if (run := _command(words, shell))]:
        return runs, [
            f"{unmarked(words[0])} and the flags after it are not read: the command ends before "
            "them, at a comment or a missing backslash."
            for words in strays
        ]
    if listed := _command([word for words in strays for word in words], shell):
        return [listed], []
    remedy = "Give the script that starts the run, or the run's log."
    raise Refusal("it has Megatron's flags, but passes them to no command", remedy).at(file.path)


def _command(words: Sequence[str], shell: Shell) -> _Command | None:
    names = [_flag(word) for word in words]
    if len(known := [place for place, name in enumerate(names) if name in FLAGS]) < 2:
        return None
    programs = [place + 1 for place in range(known[0]) if words[place].endswith(".py")]
    start = programs[-1] if programs else known[0]
    starts = [place for place in range(start, len(words)) if names[place]]
    given, opaque = {}, [word for word in words[start : starts[0]] if shell.doubt(word)]
    for first, end in pairwise([*starts, len(words)]):
        name, (head, equals, attached) = names[first], words[first].partition("=")
        values = [attached] * bool(equals) + list(words[first + 1 : end])
        is_switch = name in FLAGS and FLAGS[name].kind is switch
        while values and not unmarked(values[-1]) and shell.doubt(values[-1]):
            names_flags = re.search(r"(?i)arg|opt|flag", shell.doubt(values[-1]))
            if not (is_switch or names_flags or (name in FLAGS and len(values) > 1)):
                break
            opaque.append(values.pop())
        text = " ".join(values)
        given[name] = Given(text, doubt=shell.doubt(head + text))
    return _Command(list(words[:start]), given, opaque)


def _flag(word: str) -> str:
    return flag_name(unmarked(word).partition("=")[0]) if re.match(r"--\w", word) else ""


def _common(runs: Sequence[_Command], text: str) -> dict[str, Given]:
    """The flags of all the runs, each with its last line. Those that differ are in doubt."""
    lines = {
        flag_name(name): number
        for number, line in enumerate(text.split("\n"), 1)
        for name in re.findall(r"--\w[\w-]*", line.partition(" #")[0])
        if not line.startswith("#")
    }
    differs = Given(doubt=_DIFFERS)
    return {
        name: given._replace(line=lines.get(name))
        if all(other.given.get(name) == given for other in runs)
        else differs
        for run in runs
        for name, given in run.given.items()
    }


def _mesh(
    runs: Sequence[_Command], batch: dict[str, str], shell: Shell
) -> tuple[dict[str, int], int | None, dict[str, str]]:
    """The keys of the mesh, the number of ranks, and why a key is unknown."""
    options = [batch | _options(run.launcher) for run in runs]
    for run, own in zip(runs, options, strict=True):
        if "--nproc-per-node" in own and any(map(_TORCHRUN.search, run.launcher)):
            own.setdefault("--nnodes", "1")
    if len(found := {_sizes(own) for own in options}) > 1:
        return {}, None, {"mesh.nodes": _DIFFERS}
    [(nodes, node_size, ranks)] = found
    if nodes and ranks and not node_size and ranks > nodes and ranks % nodes == 0:
        node_size = ranks // nodes
    if nodes and node_size:
        return {"mesh.nodes": nodes, "mesh.devices_per_node": node_size}, nodes * node_size, {}
    # The nodes are left out, since alone they would be taken for nodes of the usual size.
    mesh = {"mesh.devices_per_node": node_size} if node_size else {}
    doubts = [shell.doubt(options[0].get(name, "")) for name in f"{_NODES} {_NODE_SIZE}".split()]
    doubts += [f"the script has {nodes} nodes, but not how many GPUs each has"] if nodes else []
    if why := next(filter(None, doubts), ""):
        return mesh, None, {"mesh.nodes": why}
    return mesh, ranks, {}


def _sizes(options: dict[str, str]) -> tuple[int | None, ...]:
    def known(names: str) -> Iterator[int]:
        for name in names.split():
            if (value := _whole(name, options.get(name, ""))) and (value > 1 or name not in _TASKS):
                yield value

    return tuple(next(known(names), None) for names in (_NODES, _NODE_SIZE, _RANKS))


def _options(words: Sequence[str]) -> dict[str, str]:
    """A launcher's options, as `--name=value`, `--name value` or `-N2`."""
    options = {}
    for word, following in pairwise([*words, ""]):
        if short := re.fullmatch(r"(-[Nn])(\d+)", word):
            options[short[1]] = short[2]
        elif word.startswith("-"):
            name, equals, value = word.partition("=")
            options[name.replace("_", "-")] = value if equals else following
    return options


def _whole(option: str, value: str) -> int | None:
    """Slurm may name the GPUs before their number, as in `gpu:h100:8`."""
    before = r"gpu:(?:[\w-]+:)?" if option == "--gres" else r"(?:[a-zA-Z][\w-]*:)?"
    found = re.fullmatch(before + r"(\d{1,9})(?:[:-]\1)?", value.strip("'\""))
    return int(found[1]) if found else None
