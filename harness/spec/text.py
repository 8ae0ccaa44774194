"""Read a text file however an editor saved it."""

import json
import re
from pathlib import Path

from harness.errors import InputError
from harness.spec.fields import MAX_SPEC_BYTES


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
        text = decode(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text.\n  Save it as UTF-8.") from None
    return unfenced(text.replace("\r\n", "\n").replace("\r", "\n"))


def unfenced(text: str) -> str:
    """The text without a markdown code fence around it. The lines keep their numbers."""
    if (fence := re.match(r"(\s*)```\w* *\n", text)) and text.rstrip().endswith("\n```"):
        return fence[1] + text.rstrip()[fence.end() - 1 : -3]
    return text


def decode(data: bytes, *, or_cp1252: bool = False) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

    With `or_cp1252`, what is not valid UTF-8 is taken for Windows-1252, as in Excel's plain CSV.
    Libraries that guess will not do: charset-normalizer misreads short UTF-8 files, and chardet
    takes short files with terminal colours for binary.
    """
    encoding = json.detect_encoding(data)  # by the mark, or the zero bytes of an ASCII first letter
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        if or_cp1252 and encoding.startswith("utf-8"):
            return data.decode("cp1252")
        raise
