"""The clients on this machine."""
