"""From tensors to what they are: their canonical names, kind, family, architecture and settings."""
