"""The work of the `hf-w8a8` command, which `hf_w8a8_cli` declares: a file for each subcommand, and what they share."""
