"""Numba kernels. Only a compiler process imports them, each process for one instruction set.

A maker takes constants and returns a kernel: `kernel(item, scratch, ...)` does one item of a step,
with the thread's own scratch memory. Kernels check no bounds.
"""
