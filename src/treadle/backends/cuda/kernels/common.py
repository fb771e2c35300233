"""Activations are float32, or float16 where only products read them."""

import triton
import triton.language as tl

# Float16 activations are stored divided by this: some models' pass 65504.
HALF_UNIT = tl.constexpr(16.0)
LOWEST = tl.constexpr(-1e30)  # stands in for minus infinity


@triton.jit
def read(pointers, mask):
    values = tl.load(pointers, mask, 0.0).to(tl.float32)
    if pointers.dtype.element_ty == tl.float16:
        values *= HALF_UNIT
    return values


@triton.jit
def write(pointers, values, mask):
    if pointers.dtype.element_ty == tl.float16:
        values *= 1 / HALF_UNIT
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@triton.jit
def sigmoid(x):
    return tl.sigmoid(tl.where(x < -80, -80.0, x))
