"""The CPU back end: a table of Numba kernels that a team of threads walks."""
