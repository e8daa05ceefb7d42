"""Downloads that reserved their room and stopped, against sound files that hold many zeros."""

import zipfile
from pathlib import Path

import numpy as np
import pytest

from sdcli.models.containers.reader import open_file
from sdcli.models.errors import ModelError
from tests.models.support import save, save_gguf
from tests.models.test_containers import view_pickle
from tests.references.cases import normal

ROWS = normal(0, 512, 512)
ZEROS = np.zeros_like(ROWS)
PADDED = np.vstack([ROWS[:100], ZEROS[100:]])
TENSORS = {"a.weight": ROWS, "b.weight": ROWS, "c.norm.weight": ROWS[0], "d.weight": ROWS}


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", view_pickle(0, (1536, 512), (512, 1)))
        archive.writestr("archive/data/0", ROWS.tobytes() * 3)


WRITERS = {
    "safetensors": lambda path: save(path, TENSORS),
    "gguf": lambda path: save_gguf(path, TENSORS),
    "quantized": lambda path: save_gguf(path, {name: (np.tile(ROWS, 4), "Q8_0") for name in "abc"}),
    "zip": write_zip,
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=list(WRITERS))
@pytest.mark.parametrize("missing", [(0, 1), (0.5, 1), (0.99, 1), (0.1, 0.2), (0.2, 0.8)], ids=str)
def test_an_unfinished_download_is_refused(tmp_path, write, missing):
    write(tmp_path / "whole")
    assert open_file(tmp_path / "whole").tensors
    data = np.fromfile(tmp_path / "whole", np.uint8)
    data[int(missing[0] * len(data)) : int(missing[1] * len(data))] = 0
    data.tofile(tmp_path / "unfinished")
    with pytest.raises(ModelError, match="download it again"):
        open_file(tmp_path / "unfinished")


def test_a_header_with_nothing_behind_it_is_refused(tmp_path):
    with pytest.raises(ModelError, match="never finished"):
        open_file(Path(save(tmp_path / "a", {name: 0 * np.abs(array) for name, array in TENSORS.items()})))


SOUND = {
    "untrained-layers": {"a.lora_down.weight": ROWS, "a.lora_up.weight": ZEROS, "b.lora_up.weight": ZEROS},
    "padded-rank": {"a.lora_down.weight": PADDED, "a.lora_up.weight": ROWS},
    "unused-text-layer": {"a.weight": ROWS, "b.norm.weight": ZEROS[0], "b.weight": ZEROS, "c.weight": ROWS},
    "unused-tokens": {"token_embedding.diff": np.vstack([PADDED, ROWS[:9]])},
    "dead-channels": {"a.weight": np.vstack([ROWS, ZEROS[:50], ROWS])},
}


@pytest.mark.parametrize("save", [save, save_gguf])
@pytest.mark.parametrize("tensors", SOUND.values(), ids=list(SOUND))
def test_zeros_of_a_sound_file_are_accepted(tmp_path, tensors, save):
    assert open_file(Path(save(tmp_path / "a", tensors))).tensors.keys() == tensors.keys()
