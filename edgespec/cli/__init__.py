"""The `edgespec` command. Text goes to standard output, all else to standard error."""
