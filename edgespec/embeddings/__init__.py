"""Texts to vectors, with a sentence-transformers model's bundle."""
