"""Running plans on an NVIDIA GPU: the compiler, the driver, and the kernels in src/."""
