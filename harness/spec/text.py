"""Read a text file however an editor saved it."""

import codecs
import re
from pathlib import Path

from harness.errors import InputError
from harness.spec.fields import MAX_SPEC_BYTES

_MARKS = {  # UTF-32's marks begin with UTF-16's, so they come first
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SPEC_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}.\n  Check the path.") from None
    if len(data) > MAX_SPEC_BYTES:
        raise InputError(
            f"{path}: the file is over the limit of {MAX_SPEC_BYTES >> 20} MiB.\n"
            "  Check that it is the right file, and write repeated ops once, as a block."
        )
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text.\n  Save it as UTF-8.") from None
    return _unfenced(text.replace("\r\n", "\n").replace("\r", "\n"))


def _unfenced(text: str) -> str:
    """The text without a markdown code fence around it. The lines keep their numbers."""
    if (fence := re.match(r"(\s*)```\w* *\n", text)) and text.rstrip().endswith("\n```"):
        return fence[1] + text.rstrip()[fence.end() - 1 : -3]
    return text


def encoding_of(data: bytes) -> str:
    if marked := next((name for marks, name in _MARKS.items() if data.startswith(marks)), None):
        return marked
    if b"\0" in data[:2]:  # UTF-16 with no mark: the first character is ASCII
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8-sig"
