"""Shards, manifests, fingerprints, publishing and the workers that build them. Knows columns and files."""
