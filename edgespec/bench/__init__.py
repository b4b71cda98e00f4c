"""`edgespec bench`: Spec-Bench's protocol, for our drafters and for other servers."""
