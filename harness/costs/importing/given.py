"""What the command line says of the files."""

from typing import NamedTuple


class Given(NamedTuple):
    device: str | None = None
    tag: str | None = None
    fabric: str | None = None
    collective: str | None = None
