"""Whole models from files and folders, and what is refused."""

import re

import gguf
import numpy as np
import pytest

from sdcli.kernels.weights import Stored
from sdcli.models.containers.quantize import with_format
from sdcli.models.errors import ModelError
from sdcli.models.load import load_model
from tests.models.support import (
    assert_same_weights,
    diffusers_arrays,
    rounded,
    save,
    save_folder,
    save_gguf,
    single_file_arrays,
)
from tests.references import cases
from tests.references.cases import small_model

UNET, VAE = "model.diffusion_model.", "first_stage_model."
ONE = np.ones((1, 1), np.float16)


def without(arrays, *prefixes):
    return {name: array for name, array in arrays.items() if not name.startswith(prefixes)}


def only(arrays, prefix):
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


@pytest.mark.parametrize("name", ["sd1", "sdxl", "tiny-sd", "lcm", "inpainting"])
def test_single_file(tmp_path, name):
    junk = {"model_ema.decay": ONE, "betas": ONE, VAE + "loss.logvar": ONE, "lora_te_x.lora_up.weight": ONE}
    model = load_model(save(tmp_path / "Très 猫.safetensors", single_file_arrays(name) | junk))
    model.check()
    assert (model.name, model.architecture) == ("Très 猫", cases.ARCHITECTURES[name])
    assert_same_weights(model, small_model(name))


def test_second_copies_that_a_merge_left_are_passed_over(tmp_path):
    arrays = single_file_arrays("sdxl")
    copies = {
        VAE: "vae.",
        UNET + "out.": "out.",
        "conditioner.embedders.0.transformer.": "cond_stage_model.transformer.",
    }
    for prefix, other in copies.items():
        arrays |= {other + name: np.ones(array.shape, np.float16) for name, array in only(arrays, prefix).items()}
    assert_same_weights(load_model(save(tmp_path / "merged.safetensors", arrays)), small_model("sdxl"))


def test_folder(tmp_path):
    model = load_model(save_folder(tmp_path / "xl", "sdxl", ".fp16"))
    assert (model.name, model.architecture) == ("xl", cases.ARCHITECTURES["sdxl"])
    assert [f.path.parent.name for f in model.files["model"]] == ["unet", "vae", "text_encoder", "text_encoder_2"]
    assert_same_weights(model, small_model("sdxl"))


@pytest.mark.parametrize("pattern", ["-0000{}-of-00002", ".fp16-0000{}-of-00002", "-0000{}-of-00002.fp16"])
def test_shards_are_joined_and_variants_are_not(tmp_path, pattern):
    folder = save_folder(tmp_path)
    (tmp_path / "unet/diffusion_pytorch_model.safetensors").unlink()
    tensors = list(diffusers_arrays("unet").items())
    shards = [tmp_path / f"unet/diffusion_pytorch_model{pattern.format(number)}.safetensors" for number in (1, 2)]
    save(tmp_path / "unet/diffusion_pytorch_model.non_ema.safetensors", {"conv_in.weight": ONE})
    save(shards[0], dict(tensors[::2]))
    with pytest.raises(ModelError, match="lacks shard 2 of 2"):
        load_model(folder)
    save(shards[1], dict(tensors[1::2]))
    assert_same_weights(load_model(folder), small_model("tiny-sd"))


def test_parts_replace_those_of_the_model_and_need_not_be_in_it(tmp_path):
    arrays = single_file_arrays("lcm")
    model = load_model(
        save(tmp_path / "text.safetensors", without(single_file_arrays("sd1"), VAE)),
        vae=save(tmp_path / "vae.safetensors", only(arrays, VAE)),
        diffusion_model=save(tmp_path / "unet.safetensors", diffusers_arrays("unet", "lcm")),
    )
    assert (model.vae_name, model.embeds_guidance) == ("vae", True)
    assert [file.path for file in model.files["diffusion_model"]] == [tmp_path / "unet.safetensors"]
    assert_same_weights(model, small_model("lcm"))


def test_early_gguf_with_quantized_norms_and_embeddings(tmp_path):
    arrays = single_file_arrays()
    tensors = {name: (array, "Q8_0") if array.shape[-1] % 32 == 0 else array for name, array in arrays.items()}
    model = load_model(save_gguf(tmp_path / "old.gguf", tensors))
    model.check()
    assert model.weights.named["unet.conv_norm_out.bias"].stored.format == "Q8_0"
    table = "cond_stage_model.transformer.text_model.embeddings.{}_embedding.weight"
    words, positions = (rounded(arrays[table.format(kind)], "Q8_0") for kind in ("token", "position"))
    np.testing.assert_array_equal(
        model.text_inputs([[320]])["text"][0, 0, :3], words[[49406, 320, 49407]] + positions[:3]
    )


def test_comfy_gguf_with_blocks_across_rows(tmp_path):
    arrays = only(single_file_arrays(), UNET)
    shapes = {name: array.shape for name, array in arrays.items() if array.ndim > 1 and array.size % 256 == 0}
    tensors = arrays | {name: (arrays[name].reshape(-1, 256), "Q5_0") for name in shapes}
    model = load_model("demo", diffusion_model=save_gguf(tmp_path / "unet.gguf", tensors, shapes))
    model.check()
    assert model.architecture.unet == cases.PRUNED
    expected = rounded(arrays["out.2.weight"].reshape(-1, 256), "Q5_0").reshape(4, 64, 3, 3)
    np.testing.assert_array_equal(model.weights.named["unet.conv_out.weight"].values(), expected)


def test_quantizing_at_load():
    plain, quantized = (load_model("demo", weight_type=kind).weights.named for kind in (None, "q4_1"))
    linear = "unet.mid_block.attentions.0.transformer_blocks.0.ff.net.2.weight"
    assert quantized[linear].stored.format == "Q4_1"
    np.testing.assert_array_equal(quantized[linear].values(), rounded(plain[linear].values(), "Q4_1"))
    kept = ["unet.conv_in.weight", "unet.time_embedding.linear_1.weight", "text.embeddings.token_embedding.weight"]
    assert {quantized[name].stored.format for name in kept} == {"F16"}


def test_q8_0_is_the_library_s_to_the_bit():
    halves = np.arange(-127, 127, dtype=np.float32) + 0.5
    ties = np.stack([np.nextafter(halves, towards) for towards in (0 * halves, halves, 2 * halves)], 1)
    ties = np.pad(ties, ((0, 0), (0, 29)), constant_values=127)  # so the scale is 1
    spread = cases.normal(0, 9000, 32) * np.logspace(-9, 4, 9000, dtype=np.float32)[:, None]  # more than one piece
    rows = np.concatenate([ties, spread, np.zeros((1, 32), np.float32)])
    for values in (rows, rows.astype(np.float16)):
        expected = gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType.Q8_0)
        np.testing.assert_array_equal(with_format(Stored.of("x", values), "Q8_0").read(), expected.reshape(-1))


@pytest.mark.parametrize(
    "name",
    [
        UNET + "input_blocks.0.0.weight",
        UNET + "input_blocks.1.0.in_layers.2.bias",
        UNET + "input_blocks.4.1.transformer_blocks.0.attn2.to_k.weight",
        UNET + "output_blocks.2.1.conv.weight",
        VAE + "decoder.up.3.block.0.conv1.bias",
        VAE + "encoder.conv_out.weight",
        "cond_stage_model.transformer.text_model.encoder.layers.0.layer_norm1.weight",
        "cond_stage_model.transformer.text_model.embeddings.token_embedding.weight",
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, name):
    arrays = single_file_arrays()
    with pytest.raises(ModelError, match=rf"missing.safetensors lacks the tensor .*{re.escape(name)}"):
        load_model(save(tmp_path / "missing.safetensors", without(arrays, name))).check()
    with pytest.raises(ModelError, match=rf"{re.escape(name)}\) in the shape \[3"):
        load_model(save(tmp_path / "misshapen.safetensors", arrays | {name: arrays[name][:3]})).check()


def widened(arrays, name, axis, size):
    return {name: np.resize(arrays[name], (*arrays[name].shape[:axis], size, *arrays[name].shape[axis + 1 :]))}


def refiner(arrays):
    keys = [name for name in arrays if name.endswith("attn2.to_k.weight")]
    return arrays | {UNET + "label_emb.0.0.weight": ONE} | {name: np.resize(ONE, (64, 1280)) for name in keys}


REFUSED = {
    "lora": (lambda _: {"lora_unet_conv_in.lora_up.weight": ONE}, "is a LoRA, and has no UNet"),
    "peft-lora": (lambda _: {"unet.conv_in.lora_A.weight": ONE}, "is a LoRA, and has no UNet"),
    "embedding": (lambda _: {"emb_params": ONE}, "is a textual inversion embedding"),
    "vae": (lambda arrays: only(arrays, VAE), "has no UNet, only a VAE: give it to --vae"),
    "unet": (lambda arrays: only(arrays, UNET), "has no text encoder, only a UNet: give it to --diffusion-model"),
    "no-vae": (lambda arrays: without(arrays, VAE), "has no VAE.*add one with --vae"),
    "taesd": (lambda _: {"decoder.layers.3.conv.0.weight": ONE}, "is a TAESD autoencoder"),
    "taesd-inside": (
        lambda arrays: without(arrays, VAE) | {VAE + "decoder.layers.3.conv.0.weight": ONE},
        "has a TAESD autoencoder.*--vae",
    ),
    "other": (lambda _: {"a": ONE, "b": ONE}, "not a Stable Diffusion model"),
    "flux": (lambda _: {"double_blocks.0.img_attn.qkv.weight": ONE, "b": ONE}, "is a Flux model"),
    "sd3": (lambda _: {UNET + "joint_blocks.0.x_block.attn.qkv.weight": ONE}, "is an SD3 model"),
    "cosxl": (lambda arrays: arrays | {"edm_vpred.sigma_max": ONE}, "is an EDM model"),
    "playground": (lambda arrays: arrays | {"edm_mean": ONE, "edm_std": ONE}, "is an EDM model"),
    "refiner": (refiner, "is the SDXL refiner"),
    "pix2pix": (lambda arrays: arrays | widened(arrays, UNET + "input_blocks.0.0.weight", 1, 8), "InstructPix2Pix"),
    "extra-layers": (
        lambda arrays: arrays | {UNET + "input_blocks.1.1.fuser.weight": ONE},
        "layers that sdcli does not",
    ),
    "integers": (lambda arrays: arrays | {UNET + "out.2.bias": np.ones(4, np.int8)}, "as I8, a type that"),
}


@pytest.mark.parametrize(("change", "message"), REFUSED.values(), ids=list(REFUSED))
def test_refused_by_name(tmp_path, change, message):
    with pytest.raises(ModelError, match=message):
        load_model(save(tmp_path / "a.safetensors", change(single_file_arrays()))).check()


@pytest.mark.parametrize(
    ("file", "config", "message"),
    [
        ("unet/config.json", {"attention_head_dim": 2}, "sets attention_head_dim to 2"),
        ("text_encoder/config.json", {"hidden_act": "relu"}, "sets hidden_act to relu"),
        ("scheduler/scheduler_config.json", {"beta_schedule": "linear"}, "sets beta_schedule to linear"),
        ("scheduler/scheduler_config.json", {"_class_name": "EDMEulerScheduler"}, "is an EDM model"),
        ("scheduler/scheduler_config.json", {"_class_name": "FlowMatchEulerDiscreteScheduler"}, "a flow-matching"),
        ("unet/config.json", {"timestep_post_act": "silu"}, "sets timestep_post_act to silu"),
        ("unet/config.json", {"time_embedding_act_fn": "silu"}, "sets time_embedding_act_fn to silu"),
        ("model_index.json", {"_class_name": "FluxPipeline"}, "is a Flux model"),
        ("vae/config.json", [], "cannot read .*config.json"),
    ],
)
def test_a_configuration_that_we_would_not_follow_is_refused(tmp_path, file, config, message):
    with pytest.raises(ModelError, match=message):
        load_model(save_folder(tmp_path, configs={file: config}))


def test_a_unet_of_another_family_is_refused():
    for whole, unet, title in [("seeded:sdxl", "seeded:sd1", "SD 1.x"), ("demo", "seeded:sdxl", "SDXL")]:
        with pytest.raises(ModelError, match=f"is for {title}, and {whole} is of another family"):
            load_model(whole, diffusion_model=unet)
    with pytest.raises(ModelError, match=r"takes text 1024 wide \(SD 2.x\).* gives 64"):
        load_model("demo", diffusion_model="seeded:sd2")


def test_sources_that_are_no_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "downloads/a.safetensors", {"a": ONE})
    for source in ("", "typo", "typo.ckpt", "nowhere/a.safetensors", "downloads/typo", "a/b/c", "x" * 5000):
        with pytest.raises(ModelError, match="does not exist"):
            load_model(source)
    with pytest.raises(ModelError, match=r"not a diffusers folder.*such as a.safetensors"):
        load_model("downloads")
    with pytest.raises(ModelError, match="choose from seeded:sd1"):
        load_model("seeded:sd3")
