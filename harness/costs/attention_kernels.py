"""Attention kernels: which one a name means, and how much slower it is than the fastest."""

from harness.spec.keys import squeezed

_KERNEL_OF = {
    **dict.fromkeys(("flash1", "fa1"), "flash1"),
    **dict.fromkeys(("flash2", "fa2", "flashattention2", "flash", "sdpaflash"), "flash2"),
}
# A kernel's time over that of the one that the architecture's profile was fitted to: rough
# starting points, forward and backward together. cuDNN's counts as that one.
_RATIOS = {
    "hopper": {"flash1": 3.0, "flash2": 1.7},
    "blackwell": {"flash1": 5.5, "flash2": 3.0},
}
_OTHER_ARCHITECTURES = {"flash1": 1.8}


def kernel_ratio(architecture: str, name: str) -> float:
    """The time of the named attention kernel over that of the profile's kernel.

    `name` is a spec's `train.attention`, or a row's back end. Torch's flash is flash2.
    """
    return _RATIOS.get(architecture, _OTHER_ARCHITECTURES).get(
        _KERNEL_OF.get(squeezed(name), ""), 1.0
    )
