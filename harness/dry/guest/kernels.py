"""The few kernels that torch must choose or run differently on the dry GPU."""

import ctypes
import operator
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .findings import Findings

_ATTENTION = (
    "The script asked for cuDNN's attention, which cannot start on the dry GPU. Torch's flash "
    "kernel ran in its place. It saves the same tensors, but its workspace differs."
)
_CONVOLUTION = (
    "cuDNN cannot start on the dry GPU, so convolutions and recurrent layers ran on torch's own "
    "kernels. Their workspaces differ from cuDNN's."
)
_LOGIC: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(("logical_not", "bitwise_not"), operator.not_),
    **dict.fromkeys(("logical_and", "bitwise_and.Tensor"), operator.and_),
    **dict.fromkeys(("logical_or", "bitwise_or.Tensor"), operator.or_),
}
_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


def replace_cudnn(findings: Findings) -> None:
    """Keep cuDNN off, whoever asks: it brings its own CUDA runtime, which needs a real driver."""
    flags: Any = torch._C
    flags._set_cudnn_enabled(False)
    flags._set_sdp_use_cudnn(False)
    flags._set_cudnn_enabled = lambda enabled: None
    vars(type(torch.backends.cudnn))["enabled"].setter = flags._set_cudnn_enabled

    # Where cuDNN is asked for, the kernels that can stand in for it are on, in whichever order
    # the flags are set.
    stand_ins = {
        name: getattr(flags, f"_set_sdp_use_{name}") for name in ("flash", "mem_efficient")
    }
    asked = {"cudnn": False, **dict.fromkeys(stand_ins, True)}

    def setter(name: str) -> Callable[[bool], None]:
        def ask(enabled: bool) -> None:
            asked[name] = enabled
            if asked["cudnn"]:
                findings.cudnn_attention = True
                findings.note(_ATTENTION)
            for other, enable in stand_ins.items():
                enable(asked[other] or asked["cudnn"])

        return ask

    for name in asked:
        setattr(flags, f"_set_sdp_use_{name}", setter(name))

    enable_cudnn_sdp = torch.backends.cuda.enable_cudnn_sdp

    def choose_cudnn(enabled: bool) -> None:
        """Only this rules it out: `sdpa_kernel` turns it off to restore what it found."""
        enable_cudnn_sdp(enabled)
        findings.cudnn_attention = enabled

    torch.backends.cuda.enable_cudnn_sdp = choose_cudnn

    def noted(result: Any, *_: Any) -> Any:
        findings.note(_CONVOLUTION)
        return result

    for op in ("convolution", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"):
        _after(op, noted)


def find_no_faults() -> None:
    """Make a script's checks pass: a computed bool reads as true, unless it reports a fault.

    Logic on single bools is really done, so that "not finite" and "NaN or infinite" are false.
    """
    is_known = ctypes.CDLL(None).dry_is_known
    is_known.argtypes, is_known.restype = [ctypes.c_void_p], ctypes.c_bool

    def affirm(value: Any, tensor: torch.Tensor) -> Any:
        return True if tensor.dtype == torch.bool and not is_known(tensor.data_ptr()) else value

    def settle(value: bool, result: torch.Tensor, *_: Any) -> torch.Tensor:
        if result.numel() == 1 and not torch.cuda.is_current_stream_capturing():
            result.copy_(torch.full_like(result, value, device="cpu"), non_blocking=True)
        return result

    def truth(flag: torch.Tensor) -> bool:
        """What `item` would give, without counting as a read."""
        address = flag.data_ptr()
        is_computed = flag.is_cuda and not is_known(address)
        return is_computed or ctypes.c_bool.from_address(address).value

    def deduce(logic: Callable[..., bool], result: torch.Tensor, *flags: Any) -> torch.Tensor:
        if result.numel() == 1 and all(flag.dtype == torch.bool for flag in flags):
            settle(logic(*map(truth, flags)), result)
        return result

    _after("_local_scalar_dense", affirm)  # which is `item`
    for op in ("any", "isnan", "isinf"):
        _after(op, partial(settle, False))
    for op, logic in _LOGIC.items():
        _after(op, partial(deduce, logic))


def _after(op: str, action: Callable[..., Any]) -> None:
    """Pass a CUDA kernel's result, with its inputs, through `action`.

    Autograd and torch.compile see no change.
    """
    kernel = torch.library.get_kernel(f"aten::{op}", "CUDA")

    def run(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if op in _LOGIC and not isinstance(args[-1], torch.Tensor):  # torch unwraps `x & 1`'s 1
            number = torch.tensor(args[-1], device="cpu").to(torch.result_type(*args))
            args = *args[:-1], number
        return action(kernel.call_boxed(keys, *args, **kwargs), *args)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        _library.impl(op, run, "CUDA", with_keyset=True)
