"""`edgespec selftest`: checks and times a backend on random weights, with no download."""
