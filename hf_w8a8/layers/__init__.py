"""Modules that hold INT8 weights."""
