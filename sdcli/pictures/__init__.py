"""Picture files: reading inputs, writing results, and the settings that travel in them."""
