"""Dependency treebanks."""
