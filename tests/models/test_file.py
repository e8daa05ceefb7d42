"""A file's hash and bytes are those that it had when opened."""

import hashlib
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from sdcli.models.containers import file
from sdcli.models.containers.reader import open_file
from sdcli.models.errors import ModelError
from tests.models.support import save

NUMBERS = np.arange(100_000, dtype=np.float32)
posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows lets nobody replace or cut a mapped file")


@pytest.fixture
def path(tmp_path):
    return Path(save(tmp_path / "a.safetensors", {"x": NUMBERS}))


@pytest.fixture
def mapped(monkeypatch):
    monkeypatch.setattr(file, "MAX_COPIED_BYTES", 0)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize("limit", [0, 1 << 20], ids=["mapped", "copied"])
def test_hashes_are_webui_s(path, monkeypatch, limit):
    monkeypatch.setattr(file, "MAX_COPIED_BYTES", limit)
    opened = open_file(path).file
    assert opened.short_hash().result() == sha256(path.read_bytes())[:10]
    assert opened.short_hash(lora=True).result() == sha256(NUMBERS)[:12]
    stated = Path(save(path.with_stem("b"), {"x": NUMBERS}, {"sshs_model_hash": "ab" * 32}))
    assert open_file(stated).file.short_hash(lora=True).result() == "ab" * 6


def test_a_large_file_is_hashed_once(path, mapped, monkeypatch):
    first = file.WeightsFile(path).short_hash().result()
    monkeypatch.delattr(file.WeightsFile, "_digest_from")
    assert file.WeightsFile(path).short_hash().result() == first


@posix
@pytest.mark.parametrize("replaced", [True, False])
def test_replacing_or_deleting_changes_nothing(path, mapped, replaced):
    contents, expected = open_file(path), sha256(path.read_bytes())[:10]
    assert open_file(path) is contents
    if replaced:
        Path(save(path.with_stem("b"), {"x": NUMBERS[:5]})).replace(path)
        assert open_file(path).file.short_hash().result() == sha256(path.read_bytes())[:10]
    else:
        path.unlink()
    assert contents.file.short_hash().result() == expected
    np.testing.assert_array_equal(contents.tensors["x"].values(), NUMBERS)


def test_a_small_file_is_not_kept_open(path):
    contents, expected = open_file(path), sha256(path.read_bytes())[:10]
    path.write_bytes(b"")
    path.unlink()
    assert contents.file.short_hash().result() == expected
    np.testing.assert_array_equal(contents.tensors["x"].values(), NUMBERS)


@posix
@pytest.mark.parametrize("size", [10, 500_000])
def test_writing_into_a_mapped_file_is_an_error(path, mapped, size):
    contents = open_file(path)
    path.write_bytes(bytes(size))
    for use in (contents.tensors["x"].values, contents.file.short_hash().result):
        with pytest.raises(ModelError, match="a.safetensors was overwritten or cut short while in use"):
            use()


READ_WHILE_CUT = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from sdcli.models.containers import file

file.MAX_COPIED_BYTES = 0
opened = file.WeightsFile(Path(sys.argv[1]))
view = opened.view(0, 400_000)
os.truncate(opened.path, 10)
print(sum(ThreadPoolExecutor(4).map(lambda _: int(view[5000:].sum()), range(4))), flush=True)
try:
    opened.check()
except file.ModelError as error:
    print(error, flush=True)

import mmap, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with open(opened.path.with_stem("other"), "w+b") as other:
    other.truncate(9000)
    foreign = mmap.mmap(other.fileno(), 0)
    other.truncate(0)
    foreign[8000], foreign[8000]
"""


@posix
def test_a_view_survives_its_file_being_cut_and_other_bus_errors_stay_fatal(path):
    result = subprocess.run(
        [sys.executable, "-c", READ_WHILE_CUT, path], check=False, capture_output=True, text=True, timeout=60
    )
    total, message = result.stdout.splitlines()
    assert (total, result.returncode) == ("0", -signal.SIGBUS)
    assert "cut short while in use" in message


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_released_pages_stop_counting_and_are_read_again(path, mapped, monkeypatch):
    def resident_kib():
        return int(Path("/proc/self/smaps").read_text().partition(str(path))[2].partition("Rss:")[2].split()[0])

    monkeypatch.setattr(file, "_RELEASED_BLOCK", 1 << 16)
    tensor, threads = open_file(path).tensors["x"], set(threading.enumerate())
    assert (tensor.values() == NUMBERS).all() and resident_kib() > 300
    file.start_releasing_pages()
    for thread in set(threading.enumerate()) - threads:
        thread.join()
    assert resident_kib() == 0 and (tensor.values() == NUMBERS).all()
