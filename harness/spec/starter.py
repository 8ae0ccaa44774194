"""A shipped spec with comments, and with the usual other keys commented out: `harness init`."""

import re

from pydantic import BaseModel

from harness.errors import InputError, suggest
from harness.spec.described import described
from harness.spec.keys import choices, spelled, tables
from harness.spec.load import presets
from harness.spec.schema import Spec
from harness.spec.text import read_text

_COMMENTS_AT = 30
_MOST_CHOICES = 6
_HEAD = """\
# A harness spec. Save it, edit it, and then:
#   harness plan FILE    plans from what is known, in seconds
#   harness run FILE     measures this machine first
# `harness validate FILE --resolved` shows every default. `harness schema` helps your editor.
"""
_OWN_MODEL = """\
# For a Hugging Face model, write hf_config = "path/to/config.json" in place of the family and
# its sizes.
"""


def starter(preset: str) -> str:
    if (name := spelled(preset.removesuffix(".toml"), presets())) not in presets():
        remedy = f"{suggest(name, presets())} `harness list presets` has them all."
        raise InputError(f"no preset {preset[:100]!r}.\n  {remedy}")
    text = read_text(presets()[name])
    sections = [section.strip() for section in re.split(r"^(?=\[)", text, flags=re.MULTILINE)]
    # Most of the other keys are for transformers.
    offer = bool(re.search(r"^(heads|hf_config|preset) =", text, re.MULTILINE))
    wanted = ("train", "mesh", "calibrate", "plan") if offer else ("calibrate",)
    sections += [f"[{table}]" for table in wanted if f"[{table}]" not in text]
    return "\n".join([_HEAD, *(_section(section, offer) + "\n" for section in sections if section)])


def _section(text: str, offer: bool) -> str:
    """One table of the spec, with comments. `offer` adds the usual other keys, commented out."""
    header, *lines = text.split("\n")
    name = header.strip("[]")
    if header != f"[{name}]" or name not in Spec.model_fields:
        return text
    table = next(tables(Spec.model_fields[name].annotation))
    written = [line.partition(" = ")[0] for line in lines]
    lines = [_commented(line, table, key) for line, key in zip(lines, written, strict=True)]
    if offer or name == "calibrate":
        lines += [
            _commented(f"# {key} = {description.example}", table, key)
            for key, description in described(table).items()
            if description.example and key not in written
        ]
    about = _OWN_MODEL if "heads" in written else f"# {described(Spec)[name].meaning}\n"
    return about + "\n".join([header, *lines])


def _commented(line: str, table: type[BaseModel], key: str) -> str:
    """A key's line, with the key's meaning and any short list of choices as a comment."""
    if key not in described(table) or " # " in line:
        return line
    meaning, names = described(table)[key].meaning, choices(table.model_fields[key].annotation)
    listed = f": {', '.join(names)}" if 1 < len(names) <= _MOST_CHOICES else ""
    return f"{line:<{_COMMENTS_AT}}  # {meaning}{listed}"
