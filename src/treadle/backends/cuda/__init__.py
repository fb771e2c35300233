"""The NVIDIA back end: Triton kernels, replayed as CUDA graphs.

docs/kernels-cuda.md describes it.
"""
