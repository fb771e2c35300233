"""Joining work that was split among programs, without a second launch."""

import triton
import triton.language as tl


@triton.jit
def is_last_to_arrive(counter, expected):
    """Call it after storing a partial result. The last program may read them all, past L1."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == expected - 1
    tl.store(counter, 0, is_last)  # for the next launch
    return is_last
