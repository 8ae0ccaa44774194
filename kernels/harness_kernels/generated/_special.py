"""What the templates call beyond Triton's own language. Each keeps torch's NaNs and infinities."""

import triton
import triton.language as tl

from ._libdevice import libdevice

PI = tl.constexpr(3.141592653589793)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return minimum(maximum(x, low), high)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@triton.jit
def signbit(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32 if x.dtype == tl.float32 else tl.int64, bitcast=True) < 0


@triton.jit
def trunc(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


@triton.jit
def rint(x: tl.tensor) -> tl.tensor:
    """The nearest whole number, halves to the even one. Triton 3.6 has none for AMD."""
    low = tl.floor(x)
    odd = tl.floor(low * 0.5) * 2 != low
    up = (x - low > 0.5) | ((x - low == 0.5) & odd)
    return tl.where(up, tl.ceil(x), low)


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The nearest bf16 or fp16, as fp32. bf16 is rounded by hand, as the interpreter truncates."""
    if tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        nearest = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16 << 16
        x = tl.where(x != x, x, nearest.to(tl.float32, bitcast=True))
    else:
        x = x.to(DTYPE).to(tl.float32)
    return x


@triton.jit
def inverse(x: tl.tensor) -> tl.tensor:
    return tl.where(x == 0, 0.0, 1 / x)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded. In fp32 `/` is within two ulps, so 6 / 3 could truncate to 1."""
    a, b = tl.broadcast(a, b)
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def _truncated_remainder(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """C's remainder, and where its sign is not the divisor's."""
    left = libdevice.fmod(a, b) if a.dtype.is_floating() else a % b
    return left, (left != 0) & ((left < 0) != (b < 0))


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    left, crossed = _truncated_remainder(a, b)
    return tl.where(crossed, left + b, left)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    left, crossed = _truncated_remainder(a, b)
    if a.dtype.is_floating():
        quotient = tl.where(b == 0, a / b, rint(divide(a - left, b)))
    else:
        quotient = a // b
    return quotient - crossed.to(a.dtype)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return maximum(x, 0.0) + libdevice.log1p(tl.exp(-tl.abs(x)))


@triton.jit
def mish_slope(x: tl.tensor) -> tl.tensor:
    gate = libdevice.tanh(softplus(x))
    return gate + x * sigmoid(x) * (1 - gate * gate)


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def gelu_gate(x: tl.tensor) -> tl.tensor:
    """(1 + tanh(z)) / 2 = sigmoid(2z), with z = √(2/π) · (x + 0.044715 x³)."""
    return sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))


@triton.jit
def alpha_scale(p: tl.tensor) -> tl.tensor:
    """What keeps SELU's variance at 1 through alpha dropout; 3.09 is its saturation squared."""
    return tl.where(p < 1, tl.rsqrt((3.09091329228798 * p + 1) * (1 - p)), 0.0)


@triton.jit
def _sin_cos_pi(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """sin πx and cos πx. Whole turns go first, exactly, so multiplying by π loses nothing."""
    halves = rint(x)
    flip = 1 - 4 * (halves / 2 - tl.floor(halves / 2))
    return flip * tl.sin((x - halves) * PI), flip * tl.cos((x - halves) * PI)


@triton.jit
def sinc(x: tl.tensor) -> tl.tensor:
    sine, _ = _sin_cos_pi(x)
    return tl.where(x == 0, 1.0, sine / (x * PI))


@triton.jit
def sinc_slope(x: tl.tensor) -> tl.tensor:
    """(cos πx − sinc x) / x, which cancels near 0; there, its Taylor series."""
    sine, cosine = _sin_cos_pi(x)
    z = (x * PI) * (x * PI)
    series = x * PI * PI * (-1 / 3 + z * (1 / 30 + z * (-1 / 840 + z * (1 / 45360 - z / 3991680))))
    return tl.where(tl.abs(x) < 0.1, series, (cosine - sine / (x * PI)) / x)


@triton.jit
def digamma(x: tl.tensor) -> tl.tensor:
    """Reflect to z > 0, step up with ψ(z) = ψ(z + 1) − 1/z, and end with the asymptotic series."""
    z = tl.where(x < 0, 1 - x, x)
    total = tl.zeros_like(x)
    for _ in tl.static_range(10):
        total -= 1 / z
        z += 1
    w = 1 / (z * z)
    total += tl.log(z) - 0.5 / z - w * (1 / 12 - w * (1 / 120 - w * (1 / 252 - w / 240)))
    sine, cosine = _sin_cos_pi(x)
    return tl.where(x < 0, tl.where(sine == 0, float("nan"), total - cosine / sine * PI), total)


@triton.jit
def trigamma(x: tl.tensor) -> tl.tensor:
    """The derivative of `digamma`, term by term."""
    z = tl.where(x < 0, 1 - x, x)
    total = tl.zeros_like(x)
    for _ in tl.static_range(10):
        total += 1 / (z * z)
        z += 1
    w = 1 / (z * z)
    total += (1 + 0.5 / z + w * (1 / 6 - w * (1 / 30 - w * (1 / 42 - w / 30)))) / z
    sine, _ = _sin_cos_pi(x)
    return tl.where(x < 0, 1 / (sine * sine) * PI * PI - total, total)


@triton.jit
def _philox(key: tl.tensor, STREAM: tl.constexpr, counter: tl.tensor) -> tuple[tl.tensor, ...]:
    low, high = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    return tl.philox(key, low, high, low * 0 + STREAM, low * 0)


@triton.jit
def _fraction(bits: tl.tensor) -> tl.tensor:
    """Random bits as a float, from 23 bits and a half: exact in fp32, and never 0 or 1."""
    return ((bits >> 9).to(tl.float32) + 0.5) * (1 / 8388608)


@triton.jit
def uniform(key: tl.tensor, STREAM: tl.constexpr, position: tl.tensor) -> tl.tensor:
    """The draws at these positions. Each counter of Philox serves four in a row."""
    a, b, c, d = _philox(key, STREAM, position >> 2)
    odd = (position & 1) == 1
    return _fraction(tl.where((position & 2) == 2, tl.where(odd, d, c), tl.where(odd, b, a)))


@triton.jit
def uniform_run(
    key: tl.tensor, STREAM: tl.constexpr, start: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """`uniform` of COLUMNS positions from each `start`, a multiple of 4, for a quarter the work."""
    a, b, c, d = _philox(key, STREAM, (start >> 2) + tl.arange(0, COLUMNS // 4)[None, :])
    return _fraction(tl.interleave(tl.interleave(a, c), tl.interleave(b, d)))
