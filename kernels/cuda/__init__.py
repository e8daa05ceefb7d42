"""NVIDIA GPUs: plan/ needs none, runtime/ runs plans on one, and src/ holds the kernels."""
