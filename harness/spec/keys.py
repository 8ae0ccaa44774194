"""What the schema says of each key, for whatever is derived from it."""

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
    return [each for each in leaves(annotation) if isinstance(each, str)]


def tables(annotation: Any) -> Iterator[type[BaseModel]]:
    """Those that a key can hold, at any depth."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from tables(argument)


def squeezed(text: str) -> str:
    """A name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).lower())


def spelled(value: Any, known: Iterable[str]) -> Any:
    """The known name that a text stands for, or those of a list. Anything else is left as it is."""
    names = list(known)

    def one(text: Any) -> Any:
        if not isinstance(text, str) or text in names or not re.match(r"\s*\w.{0,500}\Z", text):
            return text
        return next((name for name in names if squeezed(name) == squeezed(text)), text)

    return list(map(one, value)) if isinstance(value, list) else one(value)
