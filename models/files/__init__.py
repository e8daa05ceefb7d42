"""From files of any container and naming scheme to one mapping of lazily read tensors, and back."""
