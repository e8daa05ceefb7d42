"""Running plans on a GPU: the compiler, memory, and captured programs."""
