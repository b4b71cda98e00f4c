"""`edgespec doctor`: what this machine is, and what stands in the way."""
