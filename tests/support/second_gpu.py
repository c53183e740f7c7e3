"""A plugin for pytest under `second_gpu.c`. Our launcher opens the driver itself, so it is told apart."""

import torch

from hf_w8a8_kernels.launch import driver

torch.cuda.init()  # before that, torch would count the GPUs by another library
_context = driver._context_of(0)
driver._context_of = lambda index: _context
