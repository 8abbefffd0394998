"""Matmuls on the tensor cores, which read only 11 bits of a float32's 24.

They drop the rest, and that shrinks every product by up to 0.2%. So with torch's TF32 setting on,
operands are rounded first, as cuBLAS does. With it off, each is split into a rounded part and a
remainder, and three matmuls give all but the last bit or two of float32's accuracy.
"""

import triton
import triton.language as tl

_LARGEST = tl.constexpr((2 - 2**-10) * 2.0**127)  # that TF32 holds


@triton.jit
def _rounded(x):
    return tl.inline_asm_elementwise(
        "cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1
    )


@triton.jit
def _split(x):
    """The clamp keeps the largest numbers finite. The remainder carries a NaN or an infinity."""
    bits = tl.clamp(x, -_LARGEST, _LARGEST).to(tl.int32, bitcast=True)
    high = ((bits + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def matmul(a, b, total, PRECISION: tl.constexpr, TRANSPOSED: tl.constexpr = False):
    """`total + a @ b`, where `total` may be None.

    `TRANSPOSED` adds in the order of `b.T @ a.T`. The keys' kernel must get the very bits of the
    forward pass's scores, since the last bit of a huge one would overflow the exponential.
    """
    if a.dtype != tl.float32:
        result = tl.dot(a, b, total)
    elif PRECISION == "ieee":
        result = tl.dot(a, b, total, input_precision="ieee")
    elif PRECISION == "tf32":
        result = tl.dot(_rounded(a), _rounded(b), total, input_precision="tf32")
    else:
        a_high, a_low = _split(a)
        b_high, b_low = _split(b)
        if TRANSPOSED:
            small = tl.dot(a_high, b_low, input_precision="tf32")
            small = tl.dot(a_low, b_high, small, input_precision="tf32")
        else:
            small = tl.dot(a_low, b_high, input_precision="tf32")
            small = tl.dot(a_high, b_low, small, input_precision="tf32")
        result = tl.dot(a_high, b_high, small, input_precision="tf32")
        # Tensor cores round their sums towards zero, which over a long loop would add up.
        if total is not None:
            result += total
    return result
