"""`kvmesh doctor`: finds what stops a cache from working, and says how to fix it."""
