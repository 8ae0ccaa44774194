"""Imports point backwards along the line that docs/architecture.md draws."""

import ast
from graphlib import TopologicalSorter

import pytest

from support import ROOT

# Each part may import those before it. The kernels come first, so they import nothing of ours.
FLOW = [
    "harness_kernels",
    "errors",
    "processes",
    "spec",
    "tabular",
    "traces",
    "ops",
    "graph",
    "shard",
    "measure",
    "costs",
    "dry",
    "layout",
    "trainers",
    "program",
    "simulate",
    "search",
    "runs",
    "diagnose",
    "verify",
    "parallel",
    "report",
    "api",
    "selftest",
    "__init__",
    "cli",
    "pytest_cases",
    "pytest_plugin",
    "__main__",
]
FILES = {
    ".".join(path.relative_to(home).with_suffix("").parts): path
    for home, package in [(ROOT, "harness"), (ROOT / "kernels", "harness_kernels")]
    for path in sorted((home / package).rglob("*.py"))
}


def part_of(module):
    package, *rest = module.split(".")
    return rest[0] if package == "harness" else package


def used(tree, module):
    found = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {node.attr for node in found if getattr(node.value, "id", None) == module} or {""}


def imports(module, at_import_time=False):
    """Each of our modules that it imports from, with the name that it takes."""
    tree = ast.parse(FILES[module].read_text(encoding="utf-8"))
    for node in tree.body if at_import_time else ast.walk(tree):
        if isinstance(node, ast.Import):
            taken = [(each.name, name) for each in node.names for name in used(tree, each.name)]
        elif isinstance(node, ast.ImportFrom):
            above = module.split(".")[: -node.level]
            source = ".".join([*above, *filter(None, [node.module])])
            taken = [(source, each.name) for each in node.names]
        else:
            continue
        for source, name in taken:
            homes = (f"{source}.{name}", f"{source}.{name}.__init__", source, f"{source}.__init__")
            if home := next((each for each in homes if each in FILES), None):
                yield home, name


@pytest.fixture(scope="module")
def edges():
    return [(module, *found) for module in FILES for found in imports(module)]


def test_every_part_has_its_place():
    assert {part_of(module) for module in FILES} == set(FLOW)


def test_imports_point_backwards(edges):
    assert len(edges) > len(FILES)
    against = {
        (module, source)
        for module, source, name in edges
        if FLOW.index(part_of(source)) > FLOW.index(part_of(module)) and name != "__version__"
    }
    assert against == set()


def test_private_names_stay_in_their_files(edges):
    taken = {
        (module, source, name)
        for module, source, name in edges
        if name.startswith("_") and not name.startswith("__") and not source.endswith(f".{name}")
    }
    assert taken == set()


def test_no_modules_need_each_other_to_load():
    needs = {module: {source for source, _ in imports(module, True)} for module in FILES}
    assert set(TopologicalSorter(needs).static_order()) == set(FILES)
