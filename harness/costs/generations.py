"""Generations of GPU multiprocessor, from which an unlisted card's rates follow."""

from typing import NamedTuple


class Generation(NamedTuple):
    architecture: str
    # FLOPs in one cycle of one multiprocessor, from the makers' white papers.
    tensor_flops: int  # dense, in 16 bits with fp32 accumulation
    fp32_flops: int


# By the first compute capability of each.
_GENERATIONS = {
    (0, 0): Generation("volta", 1024, 128),
    (7, 5): Generation("turing", 1024, 128),
    (8, 0): Generation("ampere", 2048, 128),
    (8, 6): Generation("ampere", 1024, 256),
    (8, 9): Generation("ada", 1024, 256),
    (9, 0): Generation("hopper", 4096, 256),
    (10, 0): Generation("blackwell", 8192, 256),
    (12, 0): Generation("ada", 1024, 256),  # sold as Blackwell, but it runs Ada's kernels
}
_AMD = {
    "gfx90a": Generation("cdna2", 1024, 128),
    "gfx942": Generation("cdna3", 2048, 256),
    "gfx950": Generation("cdna4", 4096, 256),
}


def generation_of(capability: str, name: str) -> Generation:
    """The generation of the card with this name. `capability` is written as "9.0" or "gfx942"."""
    if capability.startswith("gfx"):
        return _AMD.get(capability, Generation("rdna", 1024, 256))
    version = tuple(map(int, capability.split(".")))
    generation = _GENERATIONS[max(first for first in _GENERATIONS if first <= version)]
    if "geforce" in name.lower():  # which accumulates in fp32 at half the rate
        return generation._replace(tensor_flops=generation.tensor_flops // 2)
    return generation
