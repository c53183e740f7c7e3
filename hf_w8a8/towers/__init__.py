"""A vision tower alone, read from a full checkpoint. A new family is a file here, and an entry in `loader.py`."""
