"""What the schema says of each key, for whatever is derived from it."""

from collections.abc import Iterator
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
