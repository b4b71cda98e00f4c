"""From the pictures of a prompt to the inputs of a vision encoder."""
