"""The `hf-w8a8` command: one file for each subcommand, and what they share."""
