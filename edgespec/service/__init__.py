"""Installing the server under systemd, and the kit that brings it to a board."""
