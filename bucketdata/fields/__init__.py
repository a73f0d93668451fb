"""Vocabularies, fields, tokenizers and embeddings: text columns in, id columns out."""
