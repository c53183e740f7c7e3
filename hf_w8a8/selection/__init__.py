"""Which layers stay float."""
