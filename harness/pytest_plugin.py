"""`pytest --harness SPEC`: the spec's ops as pytest-benchmark cases.

pytest loads this in every project of the environment, so it imports nothing more until asked to.
"""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("harness").addoption
    add("--harness", metavar="SPEC", help="benchmark the ops of this spec")
    add("--harness-costs", metavar="FILE", help="the cost table (default: as for harness run)")
    add("--harness-tag", metavar="NAME", default="", help="name the set of measurements")
    add("--harness-budget", metavar="SECONDS", type=float, help="replaces calibrate.budget_s")
    add("--harness-set", metavar="KEY=VALUE", action="append", default=[], help="replace a key")
    add("--harness-trust-code", action="store_true", help="let the spec run the code it names")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("harness"):
        from harness.pytest_cases import Cases

        config.pluginmanager.register(Cases(config), "harness-cases")
