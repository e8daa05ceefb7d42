"""Each container against files from its own library, then damaged and hostile files."""

import json
import os
import pickle
import struct
import zipfile
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sdcli.kernels.formats import BLOCKS, is_quantized
from sdcli.models.containers.gguf import TYPE_IDS
from sdcli.models.containers.reader import open_file
from sdcli.models.errors import ModelError
from tests.models.support import rounded, save, save_gguf
from tests.references import cases

REFERENCES = Path(cases.__file__).parent
NUMBERS = np.arange(24, dtype=np.float32)


def safetensors_bytes(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def open_bytes(folder, data):
    (path := folder / f"{len(list(folder.iterdir()))}.safetensors").write_bytes(data)  # the extension does not matter
    return open_file(path)


def zipped_pickle(folder, data):
    with zipfile.ZipFile(path := folder / "made.ckpt", "w") as archive:
        archive.writestr("archive/data.pkl", data)
        archive.writestr("archive/data/0", NUMBERS.tobytes())
    return path


def test_safetensors(tmp_path):
    arrays = {"half": NUMBERS.astype(np.float16).reshape(2, 12), "double": NUMBERS.astype(float), "0-d": np.float32(3)}
    contents = open_file(Path(save(tmp_path / "é猫🦊.safetensors", arrays | {"empty": NUMBERS[:0]}, {"key": "välue"})))
    assert contents.metadata == {"key": "välue"}
    assert contents.tensors["empty"].values().shape == (0,)
    for name, array in arrays.items():
        np.testing.assert_array_equal(contents.tensors[name].values(), array.astype(np.float32), strict=True)
    assert not contents.tensors["half"].read().flags.owndata


def test_safetensors_unaligned_out_of_order_and_among_types_that_we_do_not_read(tmp_path):
    places = {"x": ("F32", 2, 6, 14), "b": ("BF16", 1, 4, 6), "four": ("F4", 6, 1, 4), "flag": ("BOOL", 1, 0, 1)}
    header = {name: {"dtype": kind, "shape": [n], "data_offsets": span} for name, (kind, n, *span) in places.items()}
    tensors = open_bytes(tmp_path, safetensors_bytes(header, b"\1\1\1\1\xc0\x3f" + struct.pack("<2f", 1, -2))).tensors
    assert (tensors["x"].values().tolist(), tensors["b"].values().tolist()) == ([1, -2], [1.5])


def test_gguf_type_numbers_and_blocks_are_the_library_s():
    assert {name: gguf.GGMLQuantizationType[name].value for name in TYPE_IDS} == TYPE_IDS
    readable = {name: block for name, block in BLOCKS.items() if not name.startswith("F8")}
    assert readable == {name: gguf.GGML_QUANT_SIZES[TYPE_IDS[name]] for name in readable}


def test_gguf(tmp_path):
    matrix, long_name = cases.normal(0, 6, 256), "x" * 150
    tensors = {kind: (matrix, kind) for kind in ("Q4_0", "Q5_1", "Q8_0", "BF16")}
    tensors |= {long_name: NUMBERS.reshape(2, 3, 4), "reshaped": (matrix, "Q8_0"), "v_pred": NUMBERS[:0]}
    read = open_file(Path(save_gguf(tmp_path / "a.gguf", tensors, {"reshaped": (48, 8, 2, 2)}))).tensors
    for kind in ("Q4_0", "Q5_1", "Q8_0", "BF16"):
        assert read[kind].format == kind
        np.testing.assert_array_equal(read[kind].values(), rounded(matrix, kind))
    np.testing.assert_array_equal(read[long_name].values(), NUMBERS.reshape(2, 3, 4))
    np.testing.assert_array_equal(read["reshaped"].values(), rounded(matrix, "Q8_0").reshape(48, 8, 2, 2))
    assert read["v_pred"].shape == (0,)


def test_gguf_of_every_quantized_type(tmp_path):
    """The library cannot quantize to most of them, and any bytes are valid blocks."""
    path, random = tmp_path / "a.gguf", np.random.default_rng(0)
    blocks = {
        kind: random.integers(0, 256, (3, 512 // elements * size), np.uint8)
        for kind, (elements, size) in BLOCKS.items()
        if is_quantized(kind)
    }
    tensors = {name: (data, kind) for kind, data in blocks.items() for name in (kind, f"{kind}.conv")}
    read = open_file(Path(save_gguf(path, tensors, {f"{kind}.conv": (96, 4, 2, 2) for kind in blocks}))).tensors
    assert len(blocks) == 19
    for kind, data in blocks.items():
        with np.errstate(all="ignore"):  # some scales are infinite
            expected = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
            np.testing.assert_array_equal(read[kind].values(), expected, strict=True)
            np.testing.assert_array_equal(read[f"{kind}.conv"].values(), expected.reshape(96, 4, 2, 2), strict=True)
        assert read[kind].format == kind


@pytest.mark.parametrize("name", ["zipped.ckpt", "legacy.ckpt"])
def test_pytorch_views_among_trainer_classes(name):
    expected = {"plain": NUMBERS.reshape(2, 3, 4), "transposed": NUMBERS.reshape(4, 6).T, "strided": NUMBERS[5::3]}
    expected |= {"scalar": NUMBERS[7], "empty": NUMBERS[:0], "parameter": NUMBERS, "bfloat": NUMBERS}
    expected |= {"e4m3": NUMBERS[:16], "e5m2": NUMBERS[:8]} if name == "zipped.ckpt" else {}
    tensors = open_file(REFERENCES / name).tensors
    assert tensors.keys() == {*expected, "position_ids"}
    for key, array in expected.items():
        np.testing.assert_array_equal(tensors[key].values(), array, strict=True)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_pickle_runs_no_code(tmp_path, protocol):
    call = MakesFolder(tmp_path / "made")
    trainer = {"callback": call, "settings": [bytearray(2), {1, 2}, frozenset(), 1j, range(3)], "state_dict": {}}
    assert not open_file(zipped_pickle(tmp_path, pickle.dumps(trainer, protocol))).tensors
    for needed in ({"state_dict": {"conv.weight": call}}, {"state_dict": call}, call):
        with pytest.raises(ModelError, match=r"mkdir.* runs no code"):
            open_file(zipped_pickle(tmp_path, pickle.dumps(needed, protocol)))
    assert not (tmp_path / "made").exists()


def view_pickle(offset, shape, strides):
    def pushed(value):
        return pickle.dumps(value, 2)[2:-1]

    storage = b"(" + pushed("storage") + b"ctorch\nFloatStorage\n" + pushed("0") + pushed("cpu") + pushed(24) + b"tQ"
    arguments = b"(" + storage + pushed(offset) + pushed(shape) + pushed(strides) + b"t"
    return b"\x80\x02}" + pushed("x") + b"ctorch._utils\n_rebuild_tensor_v2\n" + arguments + b"Rs."


def test_a_view_may_reach_its_storage_s_last_element(tmp_path):
    assert open_file(zipped_pickle(tmp_path, view_pickle(1, (2,), (22,)))).tensors["x"].values().tolist() == [1, 23]


@pytest.mark.parametrize(
    "view", [(2, (2,), (22,)), (0, (25,), (1,)), (0, (2**40,), (0,)), (5, (2,), (-1,)), (-1, (), ())]
)
def test_a_view_outside_its_storage_is_refused(tmp_path, view):
    with pytest.raises(ModelError, match=r"the tensor x (lies outside its storage|has impossible sizes)"):
        open_file(zipped_pickle(tmp_path, view_pickle(*view)))


@pytest.mark.parametrize(("member", "message"), [("a/data.pkl", "has compressed"), ("a.ckpt", "unpack it first")])
def test_compressed_archives(tmp_path, member, message):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member, pickle.dumps({}))
    with pytest.raises(ModelError, match=message):
        open_file(path)


def test_dictionaries_that_hold_each_other_many_times_are_walked_once(tmp_path):
    nested = {}
    for _ in range(8):
        nested = dict.fromkeys(map(str, range(100)), nested)
    assert not open_file(zipped_pickle(tmp_path, pickle.dumps(nested, 2))).tensors


def one_tensor(**changes):
    return safetensors_bytes({"x": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | changes}, bytes(4))


EMPTY = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
LARGE = {"dtype": "F32", "shape": [1000], "data_offsets": [0, 4000]}


def gguf_header(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest + bytes(64)


BAD_FILES = {
    "empty": (b"", "is empty"),
    "web-page": (b"\n<!DOCTYPE html><title>Log in</title>", "saved web page"),
    "lfs-pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
    "picture": ((REFERENCES / "euler.png").read_bytes(), "is a picture"),
    "text": (b'{"error": "unauthorized"}', "not a safetensors, GGUF or PyTorch file"),
    "huge-header": (struct.pack("<Q", 2**50) + b"{}", "cut off"),
    "deep-header": (struct.pack("<Q", 100_005) + b'{"x":' + b"[" * 100_000, "header cannot be read"),
    "huge-tensor": (one_tensor(shape=[2**40], data_offsets=[0, 2**42]), "cut off"),
    "shape-against-offsets": (one_tensor(shape=[2**40, 2**40]), "overflow"),
    "negative-size": (one_tensor(shape=[-1, -1]), "header cannot be read"),
    "many-tensors": (safetensors_bytes(dict.fromkeys(range(50_001), EMPTY)), "claims 50001 entries"),
    "many-lists": (safetensors_bytes({"x": [[]] * 500_000}), "header cannot be read"),
    "long-name": (safetensors_bytes({"unet." + "1." * 30_000: EMPTY}), "name 'unet.[1.]{35}' is not text of up to"),
    "half-a-character": (safetensors_bytes({"\ud800": EMPTY}), "header cannot be read"),
    "overlap": (safetensors_bytes({"a": LARGE, "b": LARGE}, bytes(4000)), "invalid offset"),
    "trailing-bytes": (one_tensor() + b"tail", "not as long as its header says"),
    "gguf-overlap": (
        gguf_header(2, 0, b"".join(struct.pack("<QcIQIQ", 1, n, 1, 32, 0, 0) for n in (b"a", b"b")) + bytes(72)),
        "overlap",
    ),
    "gguf-long-name": (gguf_header(1, 0, struct.pack("<Q", 400) + b"a" * 400), "is not text of up to"),
    "scaled-fp8": (one_tensor().replace(b'{"x": {"dtype": ', b'{"SCB":{"dtype":'), "separate scales"),
    "gguf-huge-count": (gguf_header(2**60, 0), "limit"),
    "gguf-huge-string": (gguf_header(0, 1, struct.pack("<Q", 2**60)), "limit"),
    "gguf-huge-array": (gguf_header(0, 1, struct.pack("<QIIQ", 0, 9, 8, 2**60)), "limit"),
    "gguf-huge-rank": (gguf_header(1, 0, struct.pack("<QI", 0, 2**31)), "impossible sizes"),
    "gguf-ragged-blocks": (gguf_header(1, 0, struct.pack("<QIQIQ", 0, 1, 33, 8, 0)), "whole Q8_0 blocks"),
    "gguf-version-1": (b"GGUF\1" + bytes(64), "version 1"),
}


@pytest.mark.parametrize(("data", "message"), BAD_FILES.values(), ids=list(BAD_FILES))
def test_bad_file(tmp_path, data, message):
    with pytest.raises(ModelError, match=message):
        open_bytes(tmp_path, data)


@pytest.mark.parametrize("name", ["scaled_fp8", "a.scale_weight", "a.weight_scale", "a.comfy_quant"])
def test_scaled_weights_are_never_read_unscaled(tmp_path, name):
    with pytest.raises(ModelError, match="separate scales"):
        open_file(Path(save(tmp_path / "a.safetensors", {"a.weight": NUMBERS, name: NUMBERS[:1]})))


def test_any_scale_beside_fp8_is_refused(tmp_path):
    weights = {"a.weight": EMPTY | {"dtype": "F8_E4M3"}, "text.logit_scale": EMPTY, "a.dora_scale": EMPTY}
    assert len(open_bytes(tmp_path, safetensors_bytes(weights)).tensors) == 3
    with pytest.raises(ModelError, match=r"separate scales \(weight_scale_inv"):
        open_bytes(tmp_path, safetensors_bytes(weights | {"a.weight_scale_inv": EMPTY}))


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    tensors = {"a": NUMBERS, "b": NUMBERS.reshape(4, 6)}
    paths = [save(folder / "a.safetensors", tensors, {"k": "v"}), save_gguf(folder / "a.gguf", tensors, {"a": (2, 12)})]
    return [Path(path).read_bytes() for path in (*paths, REFERENCES / "zipped.ckpt", REFERENCES / "legacy.ckpt")]


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("kept", [0.3, 0.9])
def test_cut_off_file(tmp_path, samples, index, kept):
    with pytest.raises(ModelError, match="cut off"):
        open_bytes(tmp_path, samples[index][: int(kept * len(samples[index]))])


@settings(
    derandomize=True, max_examples=400, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(index=st.integers(0, 3), random=st.randoms(use_true_random=False), changes=st.integers(1, 4))
def test_any_damage_is_refused_or_readable(tmp_path, samples, index, random, changes):
    data = bytearray(samples[index])
    for _ in range(changes):
        data[random.randrange(len(data))] = random.randrange(256)
    try:
        tensors = open_bytes(tmp_path, data).tensors
    except ModelError:
        return
    assert all(tensor.read().size == tensor.nbytes for tensor in tensors.values() if tensor.format in BLOCKS)
