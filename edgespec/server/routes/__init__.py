"""A file per API, with its request, its bodies and its stream events."""
