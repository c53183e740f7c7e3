"""`hf-w8a8 chat`."""
