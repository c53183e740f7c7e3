"""INT8 kernels for NVIDIA GPUs. This package imports torch, Triton and CUDA's bindings, never transformers."""
