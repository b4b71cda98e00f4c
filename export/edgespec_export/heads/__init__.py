"""From a draft head's checkpoint to its weights file and its programs."""
