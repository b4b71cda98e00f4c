"""Running a trained draft head beside its target: a file per kind of network."""
