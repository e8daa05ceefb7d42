"""From bytes to lazily read tensors and back: file formats, diffusers folders and the hub."""
