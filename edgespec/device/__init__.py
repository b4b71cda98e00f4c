"""The machine that edgespec runs on, and the records of its runs."""
