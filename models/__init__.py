"""What the networks are, and how files store them."""
