"""Running sdcli as a user does, and writing tables for the manual."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent

# Saved defaults would change what is measured.
os.environ["SDCLI_CONFIG"] = os.devnull
for name in ("SDCLI_MODEL", "SDCLI_MODELS_DIR", "SDCLI_SERVER", "SDCLI_API_KEY"):
    os.environ.pop(name, None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command would compile its sources, as no installed one does


def sdcli(*arguments: object, checkout: Path = ROOT) -> Any:
    """The JSON that a command prints."""
    return printed("-m", "sdcli", *arguments, "--json", checkout=checkout)


def printed(*arguments: object, checkout: Path = ROOT) -> Any:
    """The JSON that Python prints, with that checkout's sdcli."""
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=checkout, env=os.environ | {"PYTHONPATH": path}, capture_output=True, check=False
    )
    if done.returncode:
        print(f"In {checkout}:\n{done.stderr[-2000:].decode(errors='replace')}", file=sys.stderr)
    done.check_returncode()
    return json.loads(done.stdout)


def as_bytes(picture: np.ndarray) -> np.ndarray:
    """From -1 to 1, as floats of whole levels."""
    return np.asarray(np.rint(127.5 * (picture.clip(-1, 1) + 1)))


def difference(first: Path, second: Path) -> np.ndarray:
    return np.subtract(*(np.asarray(Image.open(path).convert("RGB"), float) for path in (first, second)))


def psnr(error: np.ndarray) -> float:
    return float(10 * np.log10(255**2 / np.mean(error**2))) if error.any() else np.inf


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
