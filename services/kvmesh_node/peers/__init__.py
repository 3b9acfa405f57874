"""Other nodes: finding chunks on them, and answering them."""
