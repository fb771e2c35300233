"""Numba kernels. Only a compiler process imports them, each process for one instruction set.

A maker takes constants and returns a kernel: `kernel(item, scratch, ...)` does one item of a step,
with the thread's own scratch memory. A parameter `x_stride` is given the words from row to row
of the argument `x`. Kernels check no bounds. docs/kernels-cpu.md defines the terms.
"""
