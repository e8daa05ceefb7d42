"""Naming schemes, against names as published checkpoints have them."""

import numpy as np
import pytest

from sdcli.models.identify.checkpoint import open_checkpoint
from sdcli.models.identify.names import canonical_names, single_file_name
from sdcli.models.load import load_model
from tests.models.support import save
from tests.references import cases

UNET, VAE, BIG_G = "model.diffusion_model.", "first_stage_model.", "conditioner.embedders.1.model."
PUBLISHED = {
    "seeded:sd1": {
        "unet.conv_in.weight": UNET + "input_blocks.0.0.weight",
        "unet.time_embedding.linear_2.bias": UNET + "time_embed.2.bias",
        "unet.down_blocks.1.resnets.0.conv_shortcut.bias": UNET + "input_blocks.4.0.skip_connection.bias",
        "unet.down_blocks.2.downsamplers.0.conv.bias": UNET + "input_blocks.9.0.op.bias",
        "unet.mid_block.resnets.1.time_emb_proj.bias": UNET + "middle_block.2.emb_layers.1.bias",
        "unet.mid_block.attentions.0.transformer_blocks.0.norm1.bias": UNET
        + "middle_block.1.transformer_blocks.0.norm1.bias",
        "unet.up_blocks.0.upsamplers.0.conv.bias": UNET + "output_blocks.2.1.conv.bias",
        "unet.up_blocks.1.upsamplers.0.conv.bias": UNET + "output_blocks.5.2.conv.bias",
        "unet.up_blocks.3.resnets.2.conv2.bias": UNET + "output_blocks.11.0.out_layers.3.bias",
        "unet.conv_norm_out.bias": UNET + "out.0.bias",
        "vae.decoder.up_blocks.0.upsamplers.0.conv.bias": VAE + "decoder.up.3.upsample.conv.bias",
        "vae.encoder.down_blocks.1.resnets.0.conv_shortcut.bias": VAE + "encoder.down.1.block.0.nin_shortcut.bias",
        "vae.decoder.mid_block.attentions.0.to_out.0.bias": VAE + "decoder.mid.attn_1.proj_out.bias",
        "text.final_layer_norm.bias": "cond_stage_model.transformer.text_model.final_layer_norm.bias",
    },
    "seeded:sdxl": {
        "unet.add_embedding.linear_1.bias": UNET + "label_emb.0.0.bias",
        "unet.up_blocks.0.upsamplers.0.conv.bias": UNET + "output_blocks.2.2.conv.bias",
        "text2.embeddings.position_embedding.weight": BIG_G + "positional_embedding",
        "text2.embeddings.token_embedding.weight": BIG_G + "token_embedding.weight",
        "text2.encoder.layers.31.mlp.fc2.bias": BIG_G + "transformer.resblocks.31.mlp.c_proj.bias",
        "text2.encoder.layers.3.layer_norm2.bias": BIG_G + "transformer.resblocks.3.ln_2.bias",
    },
}


@pytest.mark.parametrize("source", PUBLISHED)
def test_single_file_names_both_ways(source):
    model = load_model(source)
    written = {name: single_file_name(name, model.family, model.weights.named) for name in model.weights.named}
    assert written.items() >= PUBLISHED[source].items()
    read = canonical_names(written.values())
    assert all(
        read[other] == name for name, other in written.items() if "in_proj" not in other and "text_pro" not in name
    )


@pytest.mark.parametrize(
    ("name", "canonical"),
    [
        ("cond_stage_model.transformer.final_layer_norm.bias", "text.final_layer_norm.bias"),
        ("conditioner.embedders.0.model.ln_final.bias", "text.final_layer_norm.bias"),
        ("cond_stage_model.1.transformer.text_model.final_layer_norm.bias", "text2.final_layer_norm.bias"),
        ("te.1.text_model.final_layer_norm.bias", "text2.final_layer_norm.bias"),
        ("text_encoders.clip_l.transformer.text_model.final_layer_norm.bias", "text.final_layer_norm.bias"),
        ("decoder.mid_block.attentions.0.proj_attn.bias", "vae.decoder.mid_block.attentions.0.to_out.0.bias"),
        (VAE + "encoder.mid.attn_1.to_q.bias", "vae.encoder.mid_block.attentions.0.to_q.bias"),
        ("out.2.bias", "unet.conv_out.bias"),
        (UNET + "time_embedding.cond_proj.weight", "unet.time_embedding.cond_proj.weight"),
        ("model_ema.diffusion_modelout2bias", None),
        (VAE + "loss.logvar", None),
        (BIG_G + "text_model.embeddings.position_ids", None),
        ("alphas_cumprod", None),
    ],
)
def test_other_spellings_and_junk(name, canonical):
    assert canonical_names([name]).get(name) == canonical


def test_open_clip_stacks_q_k_v_and_applies_its_projection_from_the_right(tmp_path):
    fused, projection = cases.normal(0, 12, 4), cases.normal(1, 4, 4)
    arrays = {BIG_G + "transformer.resblocks.0.attn.in_proj_weight": fused, BIG_G + "text_projection": projection}
    tensors = open_checkpoint(save(tmp_path / "a.safetensors", arrays)).tensors
    for letter, rows in zip("qkv", np.split(fused, 3), strict=True):
        np.testing.assert_array_equal(tensors[f"text2.encoder.layers.0.self_attn.{letter}_proj.weight"].values(), rows)
    np.testing.assert_array_equal(tensors["text2.text_projection.weight"].values(), projection.T)


@pytest.mark.parametrize("stored_as_linear", [False, True])
def test_a_renamed_projection_is_oriented_by_its_largest_entry(tmp_path, stored_as_linear):
    linear = np.full((1280, 1280), 0.001, np.float16)
    linear[401, 433], linear[433, 401] = 0.2307, -0.0034
    name = "cond_stage_model.1.transformer.text_model.text_projection"
    checkpoint = open_checkpoint(save(tmp_path / "a.safetensors", {name: linear if stored_as_linear else linear.T}))
    np.testing.assert_array_equal(checkpoint.tensors["text2.text_projection.weight"].values(), linear)


def test_an_encoder_s_layers_are_told_by_their_parts():
    clip, taesd = "encoder.layers.0.layer_norm1.bias", "encoder.layers.1.conv.0.bias"
    assert canonical_names([clip, taesd]) == {clip: f"text.{clip}", taesd: f"vae.{taesd}"}
