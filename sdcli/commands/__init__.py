"""The command line. Only these modules print, draw progress or exit, and they import NumPy only when they run."""
