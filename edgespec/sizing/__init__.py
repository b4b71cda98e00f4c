"""What a model needs of a machine, from its graph alone."""
