"""What a node does for a request: look up, read, write, load and hand off."""
