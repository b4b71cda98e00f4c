"""`edgespec cache`: what the cache folder holds, by model, and deleting it."""
