"""Raw text as characters, and the breaks that cut it into tokens and sentences."""
