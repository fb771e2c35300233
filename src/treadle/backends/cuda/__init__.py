"""The NVIDIA back end: Triton kernels, replayed as CUDA graphs in decode.

docs/kernels-cuda.md describes it.
"""
