"""Compiling kernels, and launching them through the CUDA driver."""
