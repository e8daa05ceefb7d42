import os
import signal
import sys
from pathlib import Path

# Set before NumPy loads. Tests run in several processes, and BLAS threads that fight for a core are many times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# No test may see the developer's own defaults, library, server or buffering.
os.environ["SDCLI_CONFIG"] = os.devnull
for name in ("SDCLI_MODEL", "SDCLI_MODELS_DIR", "SDCLI_SERVER", "SDCLI_API_KEY", "PYTHONUNBUFFERED"):
    os.environ.pop(name, None)

# Commands that tests start must run this checkout too, whatever is installed.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))

# A shell starts background jobs deaf to Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

if sys.platform == "win32":
    import _winapi

    vars(_winapi).pop("CopyFile2", None)  # Wine 8 aborts in it, and shutil does without
