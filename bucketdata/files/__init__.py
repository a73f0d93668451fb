"""Finding, reading and writing files: local ones, URLs and open ones. Knows nothing of formats."""
