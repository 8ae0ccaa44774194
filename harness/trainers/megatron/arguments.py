"""`Flag`, which says how one of Megatron's flags is written and read, and a run's `Arguments`."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

from simpleeval import EvalWithCompoundTypes, InvalidExpression

from harness.errors import InputError
from harness.tabular.files import Refusal

NEEDED = object()  # the default of a flag that Megatron does not start without
_TRUTHS = {"": True, "true": True, "yes": True, "on": True, "1": True}
_TRUTHS |= dict.fromkeys(("false", "no", "off", "0"), False)


class Undecided(Exception):
    """The file does not settle a value. The message says why."""


class NeedsDevices(Exception):
    """A value follows from the number of devices, which the file does not give."""


class Given(NamedTuple):
    text: str = ""  # the words after the flag
    line: int | None = None
    doubt: str = ""  # why those words, or whether the flag is passed at all, cannot be told


@dataclass(frozen=True)
class Flag:
    """`write` gives its value for an export, and `read` the value of the spec's `key` for a run.

    From `write`, None or False leaves the flag out, True writes it alone, and a list writes several
    words. From `read`, None leaves the key out. A flag with no key serves the `read` of another.
    """

    kind: Callable[[str], Any]  # its value from its text. A ValueError says what was wanted
    write: Callable[[Any], Any] = lambda _: None
    key: str = ""
    read: Callable[[Any, "Arguments"], Any] = lambda value, _: value
    default: Any = None  # Megatron's; a switch's is off
    also: str = ""  # its older names, and its name in a log's arguments
    is_timed: bool = False  # the estimate takes it as given, so a run that lacks it is told


Flags = dict[str, Flag]


@dataclass(frozen=True)
class Arguments:
    """The flags that a run was given, however its file spells them."""

    path: Path
    given: Mapping[str, Given]
    flags: Mapping[str, Flag] = field(repr=False)
    devices: int | None = None
    program: str = ""  # such as pretrain_gpt.py
    unseen: str = ""  # why it may have flags besides these

    def __getitem__(self, name: str) -> Any:
        flag = self.flags[name]
        if not (given := self.found(name)):
            if self.unseen or flag.default is NEEDED:
                raise Undecided(self.unseen or f"{name} is not given")
            return False if flag.kind is switch else flag.default
        if given.doubt:
            raise Undecided(given.doubt)
        try:
            return flag.kind(given.text)
        except ValueError as wanted:
            raise self.error(name, f"is {given.text[:60]!r}, not {wanted}") from None

    def found(self, name: str) -> Given | None:
        spellings = (name, *self.flags[name].also.split())
        return next((self.given[known] for known in spellings if known in self.given), None)

    def error(self, name: str, cause: str) -> InputError:
        given = self.found(name)
        return Refusal(f"{name} {cause}", "Correct it.").at(self.path, given and given.line)


def flag_name(word: str) -> str:
    return "--" + word.lstrip("-").replace("_", "-")


def from_attributes(attributes: Iterable[tuple[str, Given]]) -> dict[str, Given]:
    """Parsed arguments as flags: `name = False` is `--no-name`, and `name = None` is no flag."""
    given = {}
    for name, value in dict(attributes).items():
        if value.text.lower() == "false":
            given[flag_name(f"no-{name}")] = value._replace(text="")
        elif value.doubt or value.text not in ("", "None", "null", "~", "[]"):
            given[flag_name(name)] = value
    return given


def switch(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ValueError("true or false")
    return _TRUTHS[text.lower()]


def number(text: str) -> float:
    """Of a list, as some flags take, the first."""
    try:
        if isfinite(value := float(re.split(r"[, ]", text.strip("[]"))[0])):
            return value
    except ValueError:
        pass
    raise ValueError("a number")


def count(text: str) -> int:
    if not re.fullmatch(r"\[?\d{1,18}(\.0*)?\]?", text):
        raise ValueError("a whole number")
    return int(text.strip("[]").partition(".")[0])


def positive(text: str) -> int:
    if not (value := count(text)):
        raise ValueError("a number above 0")
    return value


def word(text: str) -> str:
    """In lower case, and without what a log puts before it, as in `AttnBackend.auto`."""
    if not text:
        raise ValueError("a name")
    return text.rpartition(".")[2].lower()


def words(text: str) -> list[str]:
    """Those of a list, in a script or in a log, which may show each as `<Scope.attn: 2>`."""
    return re.findall(r"(?<![\w.])(?:\w+\.)?([a-z]\w*)\b(?!\.)", text)


def pattern(text: str) -> int | list[int]:
    """A period, or a 0 or 1 for each layer, as in `([0]*3+[1]*58)`."""
    try:
        if re.fullmatch(r"[][()\d,+* ]+", text) and "**" not in text:
            value = EvalWithCompoundTypes().eval(text)
            if isinstance(value, int) and value > 0:
                return value
            if isinstance(value, list) and value and all(bit in (0, 1) for bit in value):
                return value
    except (InvalidExpression, SyntaxError, TypeError, RecursionError):
        pass
    raise ValueError("a number, or a list of 0 and 1")
