"""The decoding loop: draft, verify, accept, keep."""
