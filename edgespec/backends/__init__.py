"""Backends: each runs a step of a bundle's graph on one kind of device."""
