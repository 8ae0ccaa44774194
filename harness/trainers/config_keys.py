"""The keys of a trainer's config. One `Key` says both how it is written and how it is read."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from math import prod
from typing import Any

from pydantic import TypeAdapter, ValidationError

from harness.errors import InputError
from harness.tabular.files import Refusal
from harness.tabular.saved import SavedFile
from harness.trainers.launch import Launch
from harness.trainers.reading import Reading, Tables


class Unknown(Exception):
    """A config does not tell a value. With no reason, it is left to another file or a default."""


@dataclass(frozen=True)
class Key:
    name: str  # dotted
    kind: Any = Any  # the type of its value
    default: Any = None  # the trainer's
    write: Callable[[Launch], Any] = lambda launch: None  # None leaves the key out
    # What it tells of the spec, by dotted key. None tells nothing.
    reads: Mapping[str, Callable[["Config"], Any]] = field(default_factory=dict)
    is_modelled: Callable[["Config"], object] = lambda config: True  # at the value that it has


def same_as(
    name: str,
    spec_key: str,
    kind: Any,
    default: Any = None,
    *,
    spelled: Mapping[Any, Any] | None = None,
    when: Callable[[Launch], object] = lambda launch: True,
) -> Key:
    """A key that is one of the spec's under another name. `spelled` has its words for ours."""

    def write(launch: Launch) -> Any:
        if not when(launch):
            return None
        return spelled.get(launch.value(spec_key)) if spelled else launch.value(spec_key)

    def read(config: Config) -> Any:
        if not spelled or config[name] is None:
            return config[name]
        written = str(config[name]).lower()
        return next((ours for ours in spelled if str(spelled[ours]).lower() == written), None)

    def is_modelled(config: Config) -> bool:
        return config[name] is None or read(config) is not None

    return Key(name, kind, default, write, {spec_key: read}, is_modelled)


def only_at(name: str, *modelled: Any) -> Key:
    """A key that no export writes, and that harness models at these values alone."""
    usual = modelled[0]
    return Key(
        name, Any, usual, is_modelled=lambda config: config.values.get(name, usual) in modelled
    )


def steps_key(name: str) -> Key:
    """The steps of the whole training run."""

    def tokens(config: Config) -> int | None:
        steps, batch, seq = (
            config[name],
            config.spec("train.global_batch"),
            config.spec("train.seq"),
        )
        return steps * batch * seq if steps and steps > 0 and batch and seq else None

    return Key(name, int, None, lambda launch: launch.steps, {"train.tokens": tokens})


def written(keys: Sequence[Key], launch: Launch) -> dict[str, Any]:
    """A job's config, as nested tables."""
    values = ((key.name, key.write(launch)) for key in keys)
    return _nested({name: value for name, value in values if value is not None})


def as_settings(tables: Mapping[str, Any]) -> dict[str, str]:
    """A config's values as text, by dotted key."""
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in flattened(tables).items()
    }


def flattened(tables: Mapping[Any, Any], whole: Sequence[str] = ()) -> dict[str, Any]:
    """Nested tables by dotted key. Nulls are left out, and the tables in `whole` stay tables."""
    flat, pending = {}, [(str(name), value) for name, value in reversed(list(tables.items()))]
    while pending:
        name, value = pending.pop()
        if isinstance(value, dict) and name not in whole:
            pending += ((f"{name}.{key}", inner) for key, inner in reversed(value.items()))
        elif value is not None:
            flat[name] = value
    return flat


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for name, value in flat.items():
        *path, leaf = name.split(".")
        table = tables
        for part in path:
            table = table.setdefault(part, {})
        table[leaf] = value
    return tables


def checked(file: SavedFile, name: str, value: Any, kind: Any) -> Any:
    """A file's value as that type, or an error on its key's line."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        inner = [part for part in first["loc"] if str(part).isidentifier()]
        if isinstance(value, dict):
            name = ".".join(filter(None, (name, *map(str, inner))))
        if first["type"] == "missing":
            raise key_error(file, name, "this key is required") from None
        cause = f"{_shown(first['input'])} is not valid ({first['msg']})"
        raise key_error(file, name, cause) from None


def key_error(file: SavedFile, name: str, cause: str) -> InputError:
    """An error on a dotted key's line: where its last part first stands after the others."""
    position = 0
    for part in name.split("."):
        if found := re.compile(rf"""\b{re.escape(part)}["']? *[:=.\]]""").search(
            file.text, position
        ):
            position = found.end()
    line = file.text.count("\n", 0, position) + 1 if position else None
    return Refusal(f"{name}: {cause}", "Correct it.").at(file.path, line)


@dataclass(frozen=True)
class Config:
    """A trainer's config as a file gives it, to be read through the trainer's keys."""

    file: SavedFile
    framework: str
    keys: Sequence[Key]
    values: Mapping[str, Any]  # by dotted key
    sizes: Mapping[str, Any] = field(default_factory=dict)  # of the model, if it is known
    devices: int | None = None
    has_defaults: bool = True  # false for a log, where a key that is absent may have any value

    def __getitem__(self, name: str) -> Any:
        key = next(key for key in self.keys if key.name == name)
        if name not in self.values:
            if not self.has_defaults:
                raise Unknown
            return key.default
        if self.values[name] == "auto":
            raise Unknown(f'{name} is "auto"')
        return checked(self.file, name, self.values[name], key.kind)

    def spec(self, spec_key: str) -> Any:
        """What the config says of a dotted key of the spec, or None."""
        values = (key.reads[spec_key](self) for key in self.keys if spec_key in key.reads)
        return next((value for value in values if value is not None), None)

    @property
    def model_ranks(self) -> int:
        """The ranks that work on the same sequences."""
        return prod(self.spec(f"plan.{axis}") or 1 for axis in ("tp", "cp", "pp"))

    @property
    def dp(self) -> int:
        if dp := self.spec("plan.dp"):
            return int(dp)
        if not self.devices or self.devices % self.model_ranks:
            raise Unknown
        return self.devices // self.model_ranks

    def reading(self, kind: str, harmless: Sequence[str] = ()) -> Reading:
        """`harmless` has patterns of the keys that bear on neither time nor memory."""
        stated, unknown = self._stated()
        devices = None
        with suppress(Unknown):
            devices = self.dp * self.model_ranks

        def given_devices(devices: int) -> Tables:
            with_devices, _ = replace(self, devices=devices)._stated()
            return _nested({key: with_devices[key] for key in with_devices if key not in stated})

        return Reading(
            kind,
            _nested({"train.framework": self.framework} | stated),
            devices,
            unmodelled=tuple(self._unmodelled(harmless)),
            unknown=unknown,
            given_devices=given_devices,
        )

    def _stated(self) -> tuple[dict[str, Any], dict[str, str]]:
        stated, unknown = {}, {}
        for spec_key in dict.fromkeys(name for key in self.keys for name in key.reads):
            try:
                if (value := self.spec(spec_key)) is not None:
                    stated[spec_key] = value
            except Unknown as why:
                if why.args:
                    unknown[spec_key] = str(why)
        return stated, unknown

    def _unmodelled(self, harmless: Sequence[str]) -> Iterator[str]:
        for key in self.keys:
            with suppress(Unknown):
                if not key.is_modelled(self):
                    yield f"{key.name} = {_shown(self.values.get(key.name, key.default))}"
        known = {key.name for key in self.keys}
        for name, value in self.values.items():
            if name not in known and not any(fnmatchcase(name, pattern) for pattern in harmless):
                yield f"{json.dumps(name)[1:-1]} = {_shown(value)}"


def _shown(value: Any) -> str:
    try:
        text = json.dumps(value, default=str)
    except (TypeError, ValueError, RecursionError):
        return "a table"
    return text if len(text) <= 60 else f"{text[:57]}..."
