"""An engine's registered tensors, and the blocks that a call names in them."""
