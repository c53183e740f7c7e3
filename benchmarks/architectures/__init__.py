"""The sweep of transformers' architectures: `python -m benchmarks.architectures --help`."""
