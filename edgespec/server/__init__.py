"""`edgespec serve`: the OpenAI API, for one model and several callers."""
