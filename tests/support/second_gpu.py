"""A plugin for pytest under `second_gpu.c`. torch counts GPUs by another library, which is not fooled."""

import torch

torch.cuda._device_count_nvml = lambda: -1
