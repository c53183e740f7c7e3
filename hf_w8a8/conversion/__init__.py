"""Converts a checkpoint on disk piece by piece, so that the model never has to fit in memory."""
