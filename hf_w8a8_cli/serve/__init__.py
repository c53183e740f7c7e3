"""`hf-w8a8 serve`."""
