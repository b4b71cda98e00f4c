"""Paths, text files, disk space and atomic writes."""
