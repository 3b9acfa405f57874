"""The node's bookkeeping: plain synchronous classes, with no I/O and no threads."""
