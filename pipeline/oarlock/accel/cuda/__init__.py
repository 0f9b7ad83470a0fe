"""Faster paths on a GPU. Their kernels are CUDA C, which CuPy compiles at first use."""
