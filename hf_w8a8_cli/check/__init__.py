"""`hf-w8a8 check`."""
