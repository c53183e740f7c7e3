"""A mixture of experts: routing, and the grouped GEMM."""
