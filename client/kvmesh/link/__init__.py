"""The connection between a client and its node."""
