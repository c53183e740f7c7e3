"""INT8 kernels for NVIDIA GPUs. This package imports torch and Triton, never transformers."""
