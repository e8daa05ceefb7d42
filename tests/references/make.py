"""Remake the stored references: `python -m tests.references.make`, with torch, diffusers and transformers."""

import json
from argparse import Namespace
from pathlib import Path

import ftfy
import numpy as np
import torch
from diffusers import AutoencoderKL, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

from tests.references import cases, oracle

FOLDER = Path(__file__).parent
PLAIN, CROSS = "{}Block2D", "CrossAttn{}Block2D"
PRUNED = {"blocks": (CROSS, CROSS), "layers_per_block": 1, "mid_block_type": None}
UNETS = {
    "sd1": {"blocks": (CROSS, PLAIN)},
    "sd2": {"blocks": (CROSS, PLAIN), "attention_head_dim": (1, 2), "use_linear_projection": True},
    "sdxl": {
        "blocks": (PLAIN, CROSS),
        "attention_head_dim": (1, 2),
        "use_linear_projection": True,
        "cross_attention_dim": 192,
        "transformer_layers_per_block": [1, [1, 2]],
        "reverse_transformer_layers_per_block": [[2, 1, 3], 1],
        "mid_block_type": "UNetMidBlock2D",
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 128 + 1536,
    },
    "tiny-sd": PRUNED,
    "lcm": PRUNED | {"time_cond_proj_dim": 256},
    "inpainting": PRUNED | {"in_channels": 9},
}


def filled(module, model, network):
    for name, parameter in module.state_dict().items():
        weight = model.weights.named[f"{network}.{name.removeprefix('text_model.')}"]
        parameter.copy_(torch.tensor(weight.values()).reshape(parameter.shape))
    return module.eval()


def wrapped(module):
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"
    return module


def channels_first(array):
    return torch.tensor(array).permute(0, 3, 1, 2)


def channels_last(tensor):
    return tensor.permute(0, 2, 3, 1).numpy()


def build_unet(name, model):
    options = {"block_out_channels": (64, 128), "cross_attention_dim": 64} | UNETS[name]
    blocks = options.pop("blocks")
    down, up = [block.format("Down") for block in blocks], [block.format("Up") for block in reversed(blocks)]
    return filled(UNet2DConditionModel(down_block_types=down, up_block_types=up, **options), model, "unet")


def run_unet(unet, model):
    x = channels_first(np.concatenate([cases.latent(), cases.inpaint()], 3) if model.inpaints else cases.latent())
    guidance = None
    if model.embeds_guidance:
        guidance = StableDiffusionPipeline.get_guidance_scale_embedding(None, torch.tensor([cases.GUIDANCE - 1]), 256)
    sizes = torch.tensor([[cases.HEIGHT, cases.WIDTH, 0, 0, cases.HEIGHT, cases.WIDTH]])
    halves = []
    for context, pooled in cases.prompts(model.architecture):
        added = {"text_embeds": torch.tensor(pooled)[None], "time_ids": sizes}
        output = unet(x, cases.TIMESTEP, torch.tensor(context)[None], timestep_cond=guidance, added_cond_kwargs=added)
        halves.append(output.sample)
    return channels_last(torch.cat(halves))


def run_clip(model, network, width, activation, pad_id):
    config = CLIPTextConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        projection_dim=width,
        num_hidden_layers=3,
        num_attention_heads=width // 64,
        hidden_act=activation,
    )
    module = filled((CLIPTextModelWithProjection if network == "text2" else CLIPTextModel)(config), model, network)
    ids = [49406, *cases.TOKENS, 49407] + [pad_id] * (75 - len(cases.TOKENS))
    output = module(torch.tensor([ids]), output_hidden_states=True)
    states = [state[0, cases.TEXT_ROWS] for state in output.hidden_states]
    return states, getattr(module, "text_model", module).final_layer_norm, output


def text_references():
    states, norm, _ = run_clip(cases.small_model("sd1"), "text", 64, "quick_gelu", 49407)
    yield from {"sd1 text": norm(states[-1]), "sd1 text, skip 2": norm(states[-2])}.items()
    states, norm, _ = run_clip(cases.small_model("sd2"), "text", 64, "gelu", 0)
    yield "sd2 text", norm(states[-2])
    states, _, _ = run_clip(cases.small_model("sdxl"), "text", 64, "quick_gelu", 49407)
    yield from {"sdxl text": states[-2], "sdxl text, skip 3": states[-3]}.items()
    states, _, output = run_clip(cases.small_model("sdxl"), "text2", 128, "gelu", 0)
    yield from {"sdxl text2": states[-2], "sdxl pooled": output.text_embeds[0]}.items()


def network_references():
    yield from text_references()
    for name in cases.ARCHITECTURES:
        model = cases.small_model(name)
        yield f"{name} unet", run_unet(build_unet(name, model), model)

    model = cases.small_model("sd1")
    yield "circular unet", run_unet(wrapped(build_unet("sd1", model)), model)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    vae = filled(AutoencoderKL(block_out_channels=cases.VAE.channels, **blocks), model, "vae")
    posterior = vae.encode(channels_first(cases.picture())).latent_dist
    yield "mean latent", channels_last(0.18215 * posterior.mean)
    yield "decoded", channels_last(vae.decode(channels_first(cases.latent()) / 0.18215).sample)


def save_pickles():
    """Views of one storage of 0 to 23, as trainers save them, in both of PyTorch's formats; and an old embedding."""
    numbers = torch.arange(24, dtype=torch.float32)
    state = torch.nn.Module().state_dict()
    state.update(
        plain=numbers.view(2, 3, 4),
        transposed=numbers.view(4, 6).T,
        strided=numbers[5::3],
        scalar=numbers[7],
        empty=numbers[:0],
        parameter=torch.nn.Parameter(numbers.half()),
        bfloat=numbers.bfloat16(),
        position_ids=torch.arange(24).expand(1, -1),
    )
    extras = {"callbacks": {Namespace: Namespace(best=np.float64(0.5), seen={1})}, "optimizer": [numbers + 1]}
    torch.save({"state_dict": state, **extras}, FOLDER / "legacy.ckpt", _use_new_zipfile_serialization=False)
    state.update(e4m3=numbers[:16].to(torch.float8_e4m3fn), e5m2=numbers[:8].to(torch.float8_e5m2))
    torch.save({"state_dict": state, **extras}, FOLDER / "zipped.ckpt")
    vectors = torch.nn.ParameterDict({"*": torch.tensor(cases.normal(4, 2, 64))})
    torch.save({"string_to_token": {"*": torch.tensor(265)}, "string_to_param": vectors}, FOLDER / "embedding.pt")


@torch.no_grad()
def main():
    save_pickles()
    np.savez(FOLDER / "networks.npz", **{name: np.asarray(values) for name, values in network_references()})
    tokenizer = oracle.clip_tokenizer()
    lines = [json.dumps(tokenizer(ftfy.fix_text(text), add_special_tokens=False).input_ids) for text in cases.TEXTS]
    (FOLDER / "tokens.jsonl").write_text("\n".join([*lines, ""]))
    pipeline = oracle.demo_pipeline()
    for name, options in cases.PICTURES.items():
        oracle.draw(pipeline, **cases.PICTURE, **options).save(FOLDER / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main()
