"""Compiling with numba, and the disk cache of kernels. Importing this package loads neither torch nor SB3."""
