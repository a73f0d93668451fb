"""The text of a corpus, in memory or cached, and what is assigned to it."""
