"""What importing the package needs, each time in a fresh process."""

import subprocess
import sys
import textwrap

import pytest


def run(source):
    child = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)], capture_output=True, text=True, timeout=120
    )
    assert child.returncode == 0, child.stderr


def test_without_triton():
    run("""
        import sys
        sys.modules["triton"] = None  # how Python marks a module as absent
        import pytest, torch, harness_kernels
        from harness_kernels import check, reference

        x = torch.ones(2)
        assert reference.swiglu(x, x).shape == (2,)
        assert not check.available()
        for result in [check.check("swiglu", x, x), *check.check_interpreted()]:
            assert not result.passed and "not installed" in result.detail
        with pytest.raises(ImportError, match="rope needs Triton.*reference.rope"):
            from harness_kernels import rope
        assert not hasattr(harness_kernels, "gelu")
    """)


def test_asking_whether_triton_is_there_imports_nothing_heavy():
    run("""
        import sys
        from harness_kernels.check import available

        available()
        assert not {"torch", "triton", "harness"} & set(sys.modules)
    """)


def test_submodules_hide_no_kernel_and_the_cpu_needs_the_interpreter():
    pytest.importorskip("triton")
    run("""
        import importlib, inspect, os, pkgutil, sys
        os.environ.pop("TRITON_INTERPRET", None)
        import pytest, torch, harness_kernels

        for module in pkgutil.iter_modules(harness_kernels.__path__):
            importlib.import_module(f"harness_kernels.{module.name}")
        for name in harness_kernels.__all__:
            assert inspect.isfunction(getattr(harness_kernels, name))
        assert "harness" not in sys.modules
        with pytest.raises(ValueError, match="not on cpu.*TRITON_INTERPRET=1"):
            harness_kernels.swiglu(torch.ones(2), torch.ones(2))
    """)
