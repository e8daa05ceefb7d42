"""Every setting, declared once. The command line, job keys, metadata and the Python API derive from these groups."""
