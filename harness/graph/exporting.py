"""Get the `torch.export` program of a spec's `module`, or load its `exported` file."""

import inspect
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import is_dataclass
from typing import Any, TypeVar

import psutil
import torch
from torch.export import ExportedProgram
from torch.nn.modules.module import register_module_parameter_registration_hook

from harness.errors import InputError, suggest
from harness.graph.arguments import torch_dtype
from harness.graph.multi_head import plain_attention
from harness.ops.call import TensorType, leaves
from harness.spec.code import describe, load_object, user_code
from harness.spec.schema import Spec

WRAPPED = "harness_wrapped"  # the user's module, in the names that export gives
DATA_DEPENDENT = (
    "Use masks and fixed shapes in place of `if`, .item(), nonzero and boolean indices."
)
_MODULE, _INPUTS = ("model", "module"), ("model", "inputs")
T = TypeVar("T")


def load_program(spec: Spec, written: str) -> ExportedProgram:
    key, path = ("model", "exported"), spec.source.path.parent / written
    if not path.is_file():
        raise spec.error(key, f"no file {path}.", "Give its path from the spec's folder.")
    try:
        with user_code(spec), quiet():
            return torch.export.load(path)
    except Exception as error:
        raise spec.error(
            key,
            f"torch {torch.__version__} cannot load {path} ({describe(error)}).",
            "Write it again with torch.export.save, on the CPU and with this version of torch.",
        ) from None


def from_module(spec: Spec, text: str, read: Callable[[torch.nn.Module, str], T]) -> T:
    """What `read` makes of the module and its device.

    That is meta, where weights take no memory, or failing that the CPU.
    """
    factory = load_object(spec, _MODULE, text)
    if not callable(factory) or isinstance(factory, torch.nn.Module):
        cause = f"{text} is a {type(factory).__name__} object, not a function that makes a model."
        raise spec.error(_MODULE, cause, "Name a function or a class that takes no arguments.")
    sizes: list[int] = []
    count = register_module_parameter_registration_hook(lambda _, __, p: sizes.append(p.numel()))
    with user_code(spec, text):
        try:
            with count:
                module = _build(spec, factory, "meta")
            return read(module, "meta")
        except InputError:
            # The CPU would hold the weights twice, at up to four bytes: as made, and as cast.
            if 8 * sum(sizes) > psutil.virtual_memory().available / 2:
                raise
        return read(_build(spec, factory, "cpu"), "cpu")


def _build(spec: Spec, factory: Any, device: str) -> torch.nn.Module:
    try:
        with torch.device(device), torch.random.fork_rng(devices=[]):
            module = factory()
            if isinstance(module, torch.nn.Module):
                module.to(device, torch_dtype(spec.train.dtype)).train()
                return module
    except (Exception, SystemExit) as error:
        remedy = "Check that it makes the model when called with no arguments."
        raise spec.error(_MODULE, f"the factory raised {describe(error)}.", remedy) from None
    cause = f"the factory returned a {type(module).__name__}, not an nn.Module."
    raise spec.error(_MODULE, cause, "Return the model itself.")


def export_module(
    spec: Spec, module: torch.nn.Module, inputs: Mapping[str, TensorType], device: str
) -> ExportedProgram:
    wrapper = wrapped(spec, module, list(inputs))
    try:
        with quiet(), torch.device(device), torch.enable_grad(), plain_attention(module):
            examples = tuple(
                torch.empty(tensor.shape, dtype=tensor.dtype, requires_grad=tensor.requires_grad)
                for tensor in inputs.values()
            )
            return torch.export.export(wrapper, examples, strict=False)
    except (Exception, SystemExit) as error:
        cause = describe(error)
        if "DataDependent" in cause or "data-dependent" in cause:
            place = cause[cause.rfind(" (at ") :] if " (at " in cause else ""
            cause = f"torch.export cannot follow code that depends on a tensor's values{place}."
            raise spec.error(_MODULE, cause, DATA_DEPENDENT) from None
        given = ", ".join(f"{name} = {tensor}" for name, tensor in inputs.items())
        remedy = "Check the inputs' shapes and dtypes, and that torch.export accepts the model."
        raise spec.error(_INPUTS, f"forward({given}) raised {cause}.", remedy) from None


def wrapped(spec: Spec, module: torch.nn.Module, names: list[str]) -> torch.nn.Module:
    """A module that takes the inputs of these names by position, and returns only tensors."""
    return _Wrapper(module, _keywords(spec, module, names))


def _keywords(spec: Spec, module: torch.nn.Module, names: list[str]) -> list[str]:
    """The inputs' names, if forward takes them by those; no names, if they go by position."""
    signature = inspect.signature(module.forward)
    parameters = signature.parameters.values()
    known = [
        parameter.name for parameter in parameters if not parameter.kind.name.startswith("VAR_")
    ]
    if not names:
        remedy = f"Add [model.inputs], such as {(known or ['x'])[0]} = {{ shape = [8, 128] }}."
        raise spec.error(_MODULE, "the module has no example inputs.", remedy)
    unknown = [name for name in names if name not in known]
    kinds = {parameter.kind.name for parameter in parameters}
    # By position, the inputs that do match would land on other parameters.
    displaced = any(
        name in known and known.index(name) != position for position, name in enumerate(names)
    )
    by_name = not unknown or ("VAR_KEYWORD" in kinds and not known and len(kinds) == 1)
    if unknown and displaced:
        cause = f"forward has no parameter {unknown[0]!r}."
        raise spec.error((*_INPUTS, unknown[0]), cause, suggest(unknown[0], known))
    keywords = names if by_name and "POSITIONAL_ONLY" not in kinds else []
    try:
        signature.bind(*([] if keywords else names), **dict.fromkeys(keywords))
    except TypeError as error:
        cause = f"the inputs do not fit forward({', '.join(known)}): {error}."
        raise spec.error(_INPUTS, cause, "Give one input for each of its tensors.") from None
    return keywords


class _Wrapper(torch.nn.Module):
    """Wraps a module to take tensors and return only tensors, whatever else it returns."""

    def __init__(self, module: torch.nn.Module, keywords: list[str]) -> None:
        super().__init__()
        self.add_module(WRAPPED, module)
        self.keywords = keywords
        # Hugging Face models fill a cache for generation, which training never reads.
        caches = "use_cache" in inspect.signature(module.forward).parameters
        self.settings = {"use_cache": False} if caches and hasattr(module, "config") else {}

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        named = dict(zip(self.keywords, inputs, strict=False)) | self.settings
        result = getattr(self, WRAPPED)(*inputs[len(self.keywords) :], **named)
        return tuple(leaves(vars(result) if is_dataclass(result) else result, torch.Tensor))


@contextmanager
def quiet() -> Iterator[None]:
    """Silence libraries' advice, and the partial graph that torch prints when export fails."""
    captured, level = io.StringIO(), logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stderr(captured), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
    sys.stderr.write(captured.getvalue())
