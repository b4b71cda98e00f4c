"""Drafters: each guesses how the text goes on. They know nothing of backends."""
