"""The tiers of a node, working together."""
