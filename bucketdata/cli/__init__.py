"""The `bucketdata` command."""
