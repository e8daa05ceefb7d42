import os

# Set before NumPy loads. Tests run in several processes, and BLAS threads that fight for a core are many times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
