"""The CPU back end: a table of Numba kernels that a thread pool runs. See docs/kernels-cpu.md."""
