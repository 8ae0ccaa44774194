"""Math functions in fewer instructions than Triton's, for kernels bound by instruction issue."""

import triton
import triton.language as tl


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """exp(x) in two instructions. `tl.exp` adds three for results under 2⁻¹²⁶, which are 0 here."""
    return tl.exp2(x * 1.4426950408889634)  # log2(e)


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """The standard normal distribution's Φ(x), to about an fp32 ulp of 1.

    The polynomial in a = |x| is a minimax fit of log2 Φ(−a) on [0, 6.5], weighted by
    Φ(−a) · max(a, 1), which is GELU's error. Beyond that range it keeps falling, so the tail goes
    to 0 without a branch. `tl.erf` selects between two polynomials, coefficient by coefficient.
    """
    a = tl.abs(x)
    power = -1.4562418e-06 * a + 2.3728158e-05
    power = power * a - 0.00011652369
    power = power * a - 0.000292041
    power = power * a + 0.0072459285
    power = power * a - 0.05260606
    power = power * a - 0.45917836
    power = power * a - 1.1511078
    tail = tl.exp2(power * a - 1)
    return tl.where(x < 0, tail, 1 - tail)
