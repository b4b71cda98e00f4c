"""From a sentence-transformers model to an embedding bundle."""
