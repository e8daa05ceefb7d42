import os
import sys

# Set before NumPy loads. Tests run in several processes, and BLAS threads that fight for a core are many times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

if sys.platform == "win32":
    import _winapi

    vars(_winapi).pop("CopyFile2", None)  # Wine 8 aborts in it, and shutil does without
