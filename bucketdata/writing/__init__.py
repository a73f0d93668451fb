"""Writing a dataset back, with what was assigned to it."""
