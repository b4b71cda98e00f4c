"""Describing an encoder, and writing it into a bundle."""
