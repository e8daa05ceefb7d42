"""Running sdcli as a user does, and writing tables for the manual."""

import json
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent


def sdcli(*arguments: object) -> Any:
    """The JSON that a command prints."""
    command = [sys.executable, "-m", "sdcli", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def difference(first: Path, second: Path) -> np.ndarray:
    return np.subtract(*(np.asarray(Image.open(path).convert("RGB"), float) for path in (first, second)))


def psnr(error: np.ndarray) -> float:
    return float(10 * np.log10(255**2 / np.mean(error**2))) if error.any() else np.inf


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
