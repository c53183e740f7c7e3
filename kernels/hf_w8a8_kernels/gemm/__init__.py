"""The INT8 GEMMs, and the low-rank branch beside them."""
