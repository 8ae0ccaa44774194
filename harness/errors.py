"""The errors that a user can cause. Each knows its exit status."""

import difflib
from collections.abc import Iterable


class HarnessError(Exception):
    """A failure whose message is complete without a traceback."""

    exit_status = 1


class InputError(HarnessError):
    """A spec, option or file is wrong."""

    exit_status = 2


class NoFitError(HarnessError):
    """No layout fits in the devices' memory."""

    exit_status = 3


class OpError(Exception):
    """An op refuses its arguments. The caller that knows their line in the spec adds that."""

    def __init__(self, cause: str, remedy: str = "Check the op's inputs and args.") -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known name that `word` is most likely a misspelling of, if any is close."""
    names = {name.lower(): name for name in known}
    # Comparing is quadratic in the length, and a long word is no misspelling.
    near = difflib.get_close_matches(word[:100].lower(), names, n=1)
    return names[near[0]] if near else None


def suggest(word: str, known: Iterable[str]) -> str:
    """A remedy for an unknown name: the nearest known one, or the list when it is short."""
    names = list(dict.fromkeys(known))
    if near := nearest(word, names):
        return f"Did you mean {near!r}?"
    if 0 < len(names) <= 24:
        return f"Use one of: {', '.join(names)}."
    return "Check the spelling."


def first_line(error: BaseException) -> str:
    """A library exception's message, without the stack that torch appends."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return " ".join(line.strip(" *") for line in lines[: 2 if lines[0].endswith(":") else 1])
