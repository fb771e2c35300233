"""What all kernels share: reading and writing activations, and merging split work.

Activations are float32, or float16 where only matmuls read them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

# Float16 activations are stored divided by this: some models' pass 65504.
HALF_UNIT = tl.constexpr(16.0)
HAS_ASSEMBLY = tl.constexpr(not triton.knobs.runtime.interpret)
LOWEST = tl.constexpr(-1e30)  # stands in for minus infinity


class Strided(NamedTuple):
    """A 2-D tensor as a kernel's argument: its address, and the distance between its rows."""

    data: Any
    stride: int


def strided(tensor: Any) -> Strided:
    return Strided(tensor, tensor.stride(0))


class SplitScratch(NamedTuple):
    """Memory for work that is split among programs, and merged by the last of them to end."""

    partials: Any  # each program's partial result
    arrivals: Any  # for each whole result, how many of its programs have ended


@triton.jit
def wait_for_inputs(PDL: tl.constexpr):
    """Under programmatic dependent launch, wait until the launches before this one have ended.

    Until then a kernel may write nothing, and read only what no launch of the step writes. The
    next launch may then start, and get as far as its own wait.
    """
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def row_of(x, row):
    """The address of a row of a `Strided`."""
    return x.data + tl.cast(row, tl.int64) * x.stride


@triton.jit
def read(pointers, mask):
    """Activations as float32, with zeros outside the mask."""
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
def token_ids(tokens, sampled, row, mask):
    """The rows' tokens. A negative one names an output of the step before, as in `sampled_by`."""
    given = tl.load(tokens + row, mask, 0)
    return tl.maximum(tl.maximum(given, tl.load(sampled + (-1 - given), given < 0, 0)), 0)


@triton.jit
def sigmoid(x):
    return tl.sigmoid(tl.where(x < -80, -80.0, x))


@triton.jit
def ordered(bits):
    """Maps the bits of floats to integers of the same order, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def is_last_to_arrive(counter, expected):
    """Whether all the other programs have stored their partial results.

    Call it after storing one. The last program may read them all, past the L1 cache, so merging
    needs no second launch.
    """
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == expected - 1
    tl.store(counter, 0, is_last)  # for the next launch
    return is_last
