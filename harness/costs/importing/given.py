"""What the command line's options say about the files to import."""

from typing import NamedTuple


class Given(NamedTuple):
    device: str | None = None
    tag: str | None = None
    fabric: str | None = None
    collective: str | None = None
