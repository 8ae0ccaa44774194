"""Read Megatron's flags as YAML, and the results that its CI keeps beside them."""

import json
import re
from collections.abc import Iterator
from math import isfinite
from statistics import median
from typing import Any

import yaml

from harness.tabular.files import Refusal
from harness.tabular.saved import SavedFile
from harness.trainers.megatron import nemo
from harness.trainers.megatron.arguments import Arguments, Given, flag_name, from_attributes
from harness.trainers.megatron.flags import FLAGS
from harness.trainers.megatron.stated import stated
from harness.trainers.reading import Observed, Reading

_VARIABLE = re.compile(r"\$\{(\w+)(?::?-([^}]*))?\}|\$(\w+)|\$\{[^}]*\}")


def read_yaml(file: SavedFile) -> Reading:
    try:
        root = yaml.compose(file.text.replace("\xa0", " "), yaml.SafeLoader)
        leaves = dict(_leaves(root, (), set()))
    except (yaml.YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        refusal = Refusal(f"this is not valid YAML: {problem or 'it is unreadable'}", "Correct it.")
        raise refusal.at(file.path, mark and mark.line + 1) from None
    variables = {path[-1]: leaves.pop(path).text for path in [*leaves] if "ENV_VARS" in path}
    leaves = {path: _expanded(given, variables) for path, given in leaves.items()}
    if ("model", "encoder_seq_length") in leaves and ("trainer", "precision") in leaves:
        return nemo.read_config(file, {".".join(path): leaves[path] for path in leaves}, {})
    typed = {
        flag_name(path[-1]): given
        for path, given in leaves.items()
        if path[-1].startswith("--") and given.text.lower() not in ("false", "null", "~")
    }
    given = typed or from_attributes((path[-1], given) for path, given in leaves.items())
    return stated("Megatron's flags as YAML", Arguments(file.path, given, FLAGS), {}, bool(typed))


def _leaves(
    node: yaml.Node | None, path: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[tuple[str, ...], Given]]:
    """Each value as its text. YAML's own types would take 1e-5 for a string, and 4:8 for 248."""
    if isinstance(node, yaml.MappingNode):
        if id(node) not in seen:
            seen.add(id(node))
            for key, value in node.value:
                yield from _leaves(value, (*path, str(key.value)), seen)
    elif node and path:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        text = ", ".join(item.value for item in items if isinstance(item, yaml.ScalarNode))
        yield path, Given(text if items == [node] else f"[{text}]", node.start_mark.line + 1)


def _expanded(given: Given, variables: dict[str, str]) -> Given:
    def value(found: re.Match[str]) -> str:
        return variables.get(found[1] or found[3], found[0] if found[2] is None else found[2])

    text = _VARIABLE.sub(value, given.text)
    unset = _VARIABLE.search(text)
    return Given(text, given.line, f"{unset[0]} is not set" if unset else "")


def read_golden_values(file: SavedFile) -> Reading:
    try:
        metrics = json.loads(file.text)
        times = _values(metrics, "iteration-time")[1:]
        peaks = _values(metrics, "mem-max-allocated-bytes")
    except json.JSONDecodeError as error:
        refusal = Refusal(f"this is not valid JSON: {error.msg}", "Copy it again, whole.")
        raise refusal.at(file.path, error.lineno) from None
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
        cause = "its metrics do not each have numbers under `values`"
        raise Refusal(cause, "Give a golden_values file as it was written.").at(file.path) from None
    observed = Observed(
        step_s=median(times) if times else None,
        peak_gib=max(peaks) / 2**30 if peaks else None,
        peak_kind="allocated" if peaks else None,
    )
    return Reading("Megatron's golden values", observed=observed)


def _values(metrics: dict[str, Any], name: str) -> list[float]:
    """In the order of their steps. A step that was not logged has "nan"."""
    values = metrics[name]["values"] if name in metrics else []
    if isinstance(values, dict):
        values = [values[step] for step in sorted(values, key=int)]
    return [value for value in map(float, values) if isfinite(value) and value > 0]
