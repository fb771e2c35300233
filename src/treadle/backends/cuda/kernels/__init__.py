"""Triton kernels. They check no bounds beyond the masks that they state."""
