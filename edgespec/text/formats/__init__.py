"""How each family of models spells tool calls: one file per format."""
