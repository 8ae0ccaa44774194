"""A folder for each trainer: what it runs and how in `trainer.toml`, its export in `config.py`.

A `config.py` has `NAME`, `SUFFIX` and `LANGUAGE`, and four functions of a `Launch`. `lacks` gives
the reasons that the trainer cannot run the job under any layout, and `refusals` the reasons that
its config cannot express this layout. `notes` says what the user must still do, and `write` returns
the config's text.
"""

from importlib import import_module
from types import ModuleType

TRAINERS: dict[str, ModuleType] = {
    name: import_module(f"{__name__}.{name}.config")
    for name in ("megatron", "torchtitan", "deepspeed", "transformers")
}
