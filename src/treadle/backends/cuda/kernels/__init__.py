"""Triton kernels. They check no bounds beyond the masks that they state.

A program is one instance of a kernel in its launch grid, which CUDA calls a thread block. A tile is
the piece of a tensor that a program holds in registers, and `BLOCK` is the length of a 1-D tile.
"""
