"""Which collective an event of a trace is, from its name and its arguments."""

import re
from functools import lru_cache
from math import prod

from harness.traces.trace import Collective, Input

_KERNELS = re.compile(r"nccl|rccl|msccl|deep_ep::|hybrid_ep::|userbuffers_")
_KINDS = {  # by a part of the name, in lower case and with no underscores; the first that is found
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "send": "send_recv",
    "recv": "send_recv",
    "reduce": "reduce",
    "barrier": "barrier",
}
# A dtype is `BFloat16` among a collective's arguments, and `c10::BFloat16` among an op's.
_SIZES = {"double": 8, "long": 8, "float8": 1, "float": 4, "int": 4, "half": 2, "short": 2}


@lru_cache(maxsize=4096)
def is_collective_kernel(name: str) -> bool:
    return bool(_KERNELS.search(name.partition("(")[0]))


def kind_of(name: str) -> str:
    squeezed = name.partition("(")[0].lower().replace("_", "")
    return next((kind for part, kind in _KINDS.items() if part in squeezed), "")


def element_bytes(dtype: str) -> int:
    name = dtype.lower()
    return 2 if "16" in name else next((size for part, size in _SIZES.items() if part in name), 1)


@lru_cache(maxsize=4096)
def stated(name: str, elements: int, dtype: str, ranks: int | None, members: str) -> Collective:
    """From the arguments that recent traces give. A long list of members has `...` in it."""
    listed = tuple(map(int, re.findall(r"\d+", members)))
    return Collective(kind_of(name), elements * element_bytes(dtype), ranks, listed)


def annotated(name: str, inputs: tuple[Input, ...]) -> Collective:
    """From `nccl:all_reduce` and the like, which have their input but not their group."""
    kind = kind_of(name.partition(":")[2])
    if kind == "all_gather" or not inputs or not all(isinstance(n, int) for n in inputs[0].dims):
        return Collective(kind)
    return Collective(kind, prod(inputs[0].dims) * element_bytes(inputs[0].type))
