"""The learner that runs in numba, and its kernels."""
