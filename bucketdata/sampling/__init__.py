"""Buckets and epoch plans. Knows sizes only."""
