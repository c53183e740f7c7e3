"""What is on disk: the format, and the checks on files before they are loaded."""
