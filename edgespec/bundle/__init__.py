"""The bundle: its manifest, its graph of operators, and their NumPy definitions."""
