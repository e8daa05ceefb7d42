"""`convert`, read back by the formats' own libraries and by sdcli, and `inspect`."""

import lzma
import re
from dataclasses import replace
from pathlib import Path
from zlib import crc32

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from sdcli.kernels.weights import Stored, Weight
from sdcli.models.containers.quantize import format_for
from sdcli.models.errors import ModelError
from sdcli.models.export import misfits
from sdcli.models.load import load_model
from tests.models.support import assert_same_weights, diffusers_arrays, rounded, save, save_folder, single_file_arrays
from tests.references import cases

REFERENCES = Path(cases.__file__).parent
MARKERS = dict.fromkeys(["v_pred", "ztsnr"], np.empty(0, np.float32))
LINEAR = "model.diffusion_model.input_blocks.1.1.transformer_blocks.0.ff.net.2.weight"


def test_a_folder_becomes_a_standard_single_file(cli, tmp_path):
    assert cli("convert", save_folder(tmp_path / "xl", "sdxl"), "-o", "xl.safetensors").status == 0
    written, text = load_file("xl.safetensors"), diffusers_arrays("text2", "sdxl")
    big_g = "conditioner.embedders.1.model."
    stacked = np.concatenate([text[f"text_model.encoder.layers.1.self_attn.{name}_proj.bias"] for name in "qkv"])
    np.testing.assert_array_equal(written[big_g + "transformer.resblocks.1.attn.in_proj_bias"], stacked, strict=True)
    np.testing.assert_array_equal(written[big_g + "text_projection"], text["text_model.text_projection.weight"].T)
    assert written["first_stage_model.decoder.mid.attn_1.q.weight"].shape == (64, 64, 1, 1)
    assert written["model.diffusion_model.input_blocks.4.1.proj_in.weight"].shape == (128, 128)
    assert_same_weights(load_model("xl.safetensors"), cases.small_model("sdxl"))


@pytest.mark.parametrize("kind", ["f32", "bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_gguf_as_the_library_reads_it(cli, kind):
    arrays = single_file_arrays()
    report = cli("convert", save(Path("in.safetensors"), arrays), "-o", "out.gguf", "--type", kind, "--json").json
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(report["path"]).tensors}
    assert tensors.keys() == arrays.keys()
    linear = tensors[LINEAR]
    assert linear.tensor_type.name == kind.upper()
    np.testing.assert_array_equal(
        gguf.dequantize(linear.data, linear.tensor_type), rounded(arrays[LINEAR], kind.upper())
    )


def test_a_converted_model_equals_quantizing_at_load_and_keeps_its_settings(cli):
    source = save(Path("sdxl_lightning_2step.safetensors"), single_file_arrays("sdxl") | MARKERS)
    assert cli("convert", source, "-o", "renamed.gguf", "--type", "q8_0").status == 0
    converted, original = load_model("renamed.gguf"), load_model(source, weight_type="q8_0")
    assert_same_weights(converted, original)
    assert replace(converted.settings, reasons={}) == replace(original.settings, reasons={})
    assert (converted.settings.prediction, converted.settings.zero_snr, converted.settings.steps) == ("v", True, 2)
    assert {tensor.name for tensor in gguf.GGUFReader("renamed.gguf").tensors} >= MARKERS.keys()


@pytest.mark.parametrize(("layer", "status"), [(1, 1), (2, 0)])
def test_nan_stops_a_conversion_only_in_a_layer_that_runs(cli, layer, status):
    name = f"conditioner.embedders.0.transformer.text_model.encoder.layers.{layer}.mlp.fc1.weight"
    source = save(Path("a.safetensors"), single_file_arrays("sdxl") | {name: np.full((256, 64), np.nan, np.float16)})
    finished = cli("convert", source, "-o", "a.gguf", "--type", "q8_0")
    assert (finished.status, "holds NaN" in finished.err) == (status, bool(status))


def test_rows_that_do_not_fill_blocks_stay_f16():
    model, ragged = cases.small_model("sd1"), Stored.of("unet.to_k.weight", np.ones((64, 48), np.float32))
    model = replace(model, weights=replace(model.weights, named={**model.weights.named, ragged.name: Weight(ragged)}))
    assert (format_for(ragged, "Q8_0"), misfits(model, "Q8_0"), misfits(model, "F32")) == ("F16", [ragged], [])


@pytest.mark.parametrize("name", ["converted-v1.gguf", "converted-v1.safetensors"])
def test_files_of_format_version_1_still_open(name):
    """They are a small LCM marked as v-prediction, in which each tensor is filled with a number made from its name."""
    data = lzma.decompress((REFERENCES / f"{name}.xz").read_bytes())
    Path(name).write_bytes(data)
    model = load_model(name)
    assert model.architecture == cases.ARCHITECTURES["lcm"]
    assert (model.settings.prediction, model.settings.zero_snr, model.settings.size) == ("v", True, 512)
    assert (model.settings.steps, model.settings.cfg_scale, model.settings.sampler) == (4, 8, "lcm")
    for key, weight in model.weights.named.items():
        np.testing.assert_allclose(np.unique(weight.values()), [crc32(key.encode()) % 100], rtol=1e-3)

    Path("later").write_bytes(re.sub(rb"(sdcli.format_version.{3,12}?)1", rb"\g<1>2", data, count=1))
    with pytest.raises(ModelError, match="format version 2, from a later sdcli"):
        load_model("later")


def test_a_failed_conversion_leaves_nothing(cli, tmp_path):
    arrays = single_file_arrays()
    whole = Path(save(tmp_path / "whole", arrays)).read_bytes()
    (tmp_path / "half").write_bytes(whole[: len(whole) // 2])
    too_large = arrays | {LINEAR: np.full(arrays[LINEAR].shape, 1e6, np.float32)}
    failures = {
        "cut off": tmp_path / "half",
        "is a LoRA": save(tmp_path / "lora", {"lora_unet_conv_in.lora_up.weight": arrays[LINEAR]}),
        "only a UNet": save(tmp_path / "unet", diffusers_arrays("unet")),
        "lacks the tensor": save(tmp_path / "holed", {name: arrays[name] for name in arrays if name != LINEAR}),
        "too large for F16": save(tmp_path / "loud", too_large),
    }
    for message, source in failures.items():
        finished = cli("convert", source, "-o", "out.gguf")
        assert (finished.status, message in finished.err, list(Path().iterdir())) == (1, True, [])


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-o", "a.gguf", "--type", "q4_K"], 2, "can be read but not written"),
        (["-o", "a.gguf", "--type", "int4"], 2, "not a known type"),
        (["-o", "a.safetensors", "--type", "q8_0"], 2, "cannot hold q8_0"),
        (["-o", "a.ckpt"], 2, "must end in .gguf or .safetensors"),
        (["-o", "kept.gguf"], 1, "exists already"),
    ],
)
def test_wrong_conversions(cli, arguments, status, message):
    Path("kept.gguf").write_text("kept")
    finished = cli("convert", "demo", *arguments)
    assert (finished.status, message in finished.err) == (status, True)
    assert [path.read_text() for path in Path().iterdir()] == ["kept"]


def test_inspect_a_model(cli):
    report = cli("inspect", save(Path("a.safetensors"), single_file_arrays("sdxl") | MARKERS), "--json").json
    assert (report["family"], report["prediction"], report["parts"]) == ("sdxl", "v", ["unet", "vae", "text", "text2"])
    vae = diffusers_arrays("vae").values()
    assert (report["parameters"]["vae"], report["types"]["vae"]) == (sum(a.size for a in vae), {"F16": len(vae)})
    text = cli("inspect", "seeded:sd1").out
    assert "859,520,964" in text and "512 px (usual for SD 1.x)" in text


def test_inspect_what_is_no_whole_model(cli):
    lora = {"lora_unet_mid_block_attn2_to_k.lora_down.weight": np.ones((4, 2048), np.float16)}
    expected = {
        ("a LoRA", "sdxl"): lora,
        ("a textual inversion embedding", "sd2"): {"emb_params": np.ones((3, 1024), np.float16)},
        ("a UNet", "sd1"): diffusers_arrays("unet"),
        ("a VAE", None): diffusers_arrays("vae"),
        ("a Flux model", None): dict.fromkeys(["double_blocks.0.a", "double_blocks.0.b"], np.ones(1)),
        ("a depth model", None): diffusers_arrays("unet") | {"conv_in.weight": np.ones((64, 5, 3, 3))},
    }
    for number, (identity, arrays) in enumerate(expected.items()):
        report = cli("inspect", save(Path(str(number)), arrays), "--json").json
        assert (report["kind"], report["family"], report["prediction"]) == (*identity, None)
    assert "give it to --vae" in cli("inspect", "3").out


def test_a_folder_in_the_output_s_place_is_refused_first(cli):
    Path("a.gguf").mkdir()
    assert "it is a folder" in cli("convert", "absent.ckpt", "-o", "a.gguf", "--overwrite").err


def test_a_text_encoder_with_no_prefix_is_not_taken_for_a_vae(cli):
    arrays = {name.removeprefix("text_model."): array for name, array in diffusers_arrays("text").items()}
    assert cli("inspect", save(Path("model.safetensors"), arrays), "--json").json["kind"] == "a text encoder"


def test_inspect_names_an_adapter_that_we_do_not_run(cli):
    arrays = {"lora_unet_conv_in.oft_blocks": np.ones((4, 2, 2), np.float32)}
    assert cli("inspect", save(Path("a.safetensors"), arrays), "--json").json["kind"] == "an OFT or BOFT adapter"
