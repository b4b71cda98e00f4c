"""Answers that follow a JSON schema or call tools, enforced by llguidance."""
