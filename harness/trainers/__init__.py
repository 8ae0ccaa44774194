"""A folder for each trainer: what it runs and how in `trainer.toml`, its export in `config.py`.

A `config.py` has `NAME`, `SUFFIX` and `LANGUAGE`, and five functions of a `Launch`. `lacks` gives
the reasons that the trainer cannot run the job under any layout, and `refusals` the reasons that
its config cannot express this layout. `notes` says what the user must still do, `write` returns the
config's text, and `settings` its flags or keys with their values. `readers.py` describes `read.py`.

For `verify --dry` it has `REQUIRES`, the modules that the trainer needs, and `dry_command`, what
follows `python` to start one rank. It may have `files`, further files by their suffixes, and
`command`, what each node of a Slurm job runs.
"""

from importlib import import_module
from types import ModuleType

TRAINERS: dict[str, ModuleType] = {
    name: import_module(f"{__name__}.{name}.config")
    for name in ("megatron", "torchtitan", "deepspeed", "transformers")
}
