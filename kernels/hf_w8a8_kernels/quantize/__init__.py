"""The kernels that round rows to INT8, alone or after a norm or an activation."""
