"""Running a bundle's encoder, for images or for embeddings, on each backend."""
