"""An encoder: a graph without a cache, whose rows all see each other."""
