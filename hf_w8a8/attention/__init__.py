"""One way to attend, over a table of backends."""
