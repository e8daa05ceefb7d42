"""A command-line Stable Diffusion engine on its own CUDA kernels."""
