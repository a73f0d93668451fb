"""Files with a token to a line."""
