"""Triton kernels with their launchers, and the loader of the CUDA extension."""
