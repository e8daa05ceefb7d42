import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_kernels_stays_a_namespace_package():
    """As a plain package it would hide Hugging Face's `kernels` from transformers, in a checkout."""
    assert not (ROOT / "kernels" / "__init__.py").exists()


def test_a_checkout_without_symbolic_links_imports(tmp_path):
    for folder, file in (("sdcli", "__init__.py"), ("kernels", "errors.py")):
        (tmp_path / folder).mkdir()
        shutil.copy(ROOT / folder / file, tmp_path / folder)
    (tmp_path / "sdcli" / "kernels").write_text("../kernels")  # as Git for Windows leaves it
    command = [sys.executable, "-c", "from sdcli.kernels import errors; print(errors.__file__)"]
    assert Path(subprocess.check_output(command, cwd=tmp_path, text=True).strip()).samefile(
        tmp_path / "kernels/errors.py"
    )


def test_no_pattern_repeats_a_group_possessively():
    """Python before 3.11.5, which Debian 12 has, matches those wrongly. An atomic group does the same job."""
    files = [path for folder in ("sdcli", "models", "kernels") for path in (ROOT / folder).rglob("*.py")]
    assert files and not [path for path in files if re.search(r"(?<!\\)\)[*+?]\+", path.read_text("utf-8"))]
