"""Timing networks and single kernels on any back end."""
