"""Making the prior of a bundle, at export."""
