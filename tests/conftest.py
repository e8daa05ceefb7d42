import os
import sys
from pathlib import Path

# Set before NumPy loads. Tests run in several processes, and BLAS threads that fight for a core are many times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Commands that tests start must run this checkout too, whatever is installed.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))

if sys.platform == "win32":
    import _winapi

    vars(_winapi).pop("CopyFile2", None)  # Wine 8 aborts in it, and shutil does without
