"""Moving chunks between nodes. The receiver reserves space and asks; the holder pushes. See docs/transport.md."""
