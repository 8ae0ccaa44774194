"""Generate one Triton kernel, and one for its backward, from elementwise ops and views.

    gated = Generated(lambda x: torch.relu(x[..., :64]) * x[..., 64:])
    gated(x).sum().backward()
    print(gated.kernel(x).forward.source.text)

Only running a kernel needs Triton. The stages: `_trace` and `_lower` make a `Region`;
`_terms` turns its views into the index arithmetic of `_space`; `_program` fills in
`templates.toml`, forward and backward; `_tiling` and `_source` write the kernel; `_kernel` runs it,
and `_sums` adds up its partial sums.
"""

from ._compare import errors
from ._kernel import RegionKernel
from ._lower import Builder, Value, covers, name_of
from ._region import Declined, Region, TensorMeta
from ._trace import Generated

__all__ = [
    "Builder",
    "Declined",
    "Generated",
    "Region",
    "RegionKernel",
    "TensorMeta",
    "Value",
    "covers",
    "errors",
    "name_of",
]
