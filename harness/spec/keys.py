"""Read the schema's annotations: the types, choices and tables that a key can hold."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel


def leaves(annotation: Any) -> Iterator[Any]:
    """The types and literal values that a key can hold, alone or in a list. A map is `dict`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from arguments
    elif origin is dict:
        yield dict
    elif origin is None and annotation is not type(None):
        yield annotation
    else:
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from leaves(argument)


def choices(annotation: Any) -> list[str]:
    return [leaf for leaf in leaves(annotation) if isinstance(leaf, str)]


def tables(annotation: Any) -> Iterator[type[BaseModel]]:
    """The table classes that a key can hold, at any depth."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from tables(argument)


def squeezed(text: str) -> str:
    """A name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).lower())


def spelled(value: Any, known: Iterable[str]) -> Any:
    """The known name that a text, or each text of a list, stands for. Others stay as they are."""
    names = list(known)

    def respell(text: Any) -> Any:
        if not isinstance(text, str) or text in names or not re.match(r"\s*\w.{0,500}\Z", text):
            return text
        return next((name for name in names if squeezed(name) == squeezed(text)), text)

    return list(map(respell, value)) if isinstance(value, list) else respell(value)
