"""The calls that operators make."""
