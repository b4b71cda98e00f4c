"""The vision encoders: a file per family, and how an export adds one to a bundle."""
