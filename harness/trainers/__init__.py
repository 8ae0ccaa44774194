"""A folder for each trainer: its abilities and habits in `trainer.toml`, its export in `config.py`.

A `config.py` has `NAME`, `SUFFIX` and `LANGUAGE`, and four functions of a `Launch`: `lacks` for
what no layout could mend, `refusals` for the limits of its config, `notes`, and `write`.
"""

from importlib import import_module
from types import ModuleType

TRAINERS: dict[str, ModuleType] = {
    name: import_module(f"{__name__}.{name}.config")
    for name in ("megatron", "torchtitan", "deepspeed")
}
