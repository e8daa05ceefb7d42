"""One row of the comparison in diffusers: `peer.py NETWORK WIDTH HEIGHT eager|compiled DEVICE`. compare.py runs it.

It warms up, says so in a line, waits for a line in return, and then prints its times as JSON.
Weights are random, fp16 and channels-last, with fused QKV. A UNet step is a batch of two, as in guidance.
With `+control`, it includes a full ControlNet as the pipeline calls it, with its hint's network.
With `+batch`, it takes 8 pictures, and the time is that for each.
"""

import json
import os
import sys
from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch.nn.functional import interpolate, leaky_relu

SAMPLES, PICTURES = 15, 8
UNETS = {
    "sd1": {"cross_attention_dim": 768, "attention_head_dim": 8},
    "sdxl": {
        "block_out_channels": (320, 640, 1280),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "transformer_layers_per_block": (1, 2, 10),
        "cross_attention_dim": 2048,
        "attention_head_dim": (5, 10, 20),
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
}
VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
}

Call = Callable[[], object]


def control_config(family: str) -> dict[str, Any]:
    return {key: value for key, value in UNETS[family].items() if key != "up_block_types"}


def noise(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(*shape, device=device, dtype=torch.half if device == "cuda" else torch.float)


def median_ms(call: Call, device: str) -> float:
    def seconds() -> float:
        torch.get_device_module(device).synchronize()
        start = perf_counter()
        call()
        torch.get_device_module(device).synchronize()
        return perf_counter() - start

    return 1000 * median(seconds() for _ in range(SAMPLES))


def as_cuda_graph(call: Call, repeats: int = 1) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    return graph.replay


def x4plus(picture: torch.Tensor) -> Call:
    """Real-ESRGAN's RRDBNet, which diffusers lacks."""

    def conv(inputs: int, outputs: int) -> torch.nn.Module:
        return torch.nn.Conv2d(inputs, outputs, 3, padding=1).to(picture).to(memory_format=torch.channels_last)

    first, last, (trunk, *doublings, hr) = conv(3, 64), conv(64, 3), [conv(64, 64) for _ in range(4)]
    blocks = [[[conv(64 + 32 * k, 32 if k < 4 else 64) for k in range(5)] for _ in range(3)] for _ in range(23)]

    def call() -> object:
        x = start = first(picture)
        for block in blocks:
            before = x
            for *growing, closing in block:
                features = [x]
                for layer in growing:
                    features.append(leaky_relu(layer(torch.cat(features, 1)), 0.2))
                x = x + 0.2 * closing(torch.cat(features, 1))
            x = before + 0.2 * x
        x = start + trunk(x)
        for layer in doublings:
            x = leaky_relu(layer(interpolate(x, scale_factor=2)), 0.2)
        return last(leaky_relu(hr(x), 0.2))

    return call


def build(network: str, width: int, height: int, device: str) -> Call:
    if network == "esrgan":
        return x4plus(noise(device, 1, 3, height, width).contiguous(memory_format=torch.channels_last))
    from diffusers import AutoencoderKL, ControlNetModel, UNet2DConditionModel

    def prepared(model: Any) -> Any:
        model = model.half() if device == "cuda" else model
        return model.eval().requires_grad_(False).to(memory_format=torch.channels_last)

    network, _, addon = network.partition("+")
    rows = 1 if network == "vae" else 2 * PICTURES if addon == "batch" else 2
    latent = noise(device, rows, 4, height // 8, width // 8)
    latent = latent.contiguous(memory_format=torch.channels_last)
    with torch.device(device):
        model = AutoencoderKL(**VAE) if network == "vae" else UNet2DConditionModel(**UNETS[network])
        control = prepared(ControlNetModel(**control_config(network))) if addon == "control" else None
    model = prepared(model)
    model.fuse_qkv_projections()
    if network == "vae":
        return lambda: model.decoder(model.post_quant_conv(latent))
    timesteps = torch.tensor([500.0] * rows, device=device)
    context = noise(device, rows, 77, model.config.cross_attention_dim)
    added = (
        {"text_embeds": noise(device, rows, 1280), "time_ids": noise(device, rows, 6)} if network == "sdxl" else None
    )
    shared = {"added_cond_kwargs": added, "return_dict": False}
    if control is None:
        return lambda: model(latent, timesteps, context, **shared)[0]
    hint = noise(device, 2, 3, height, width).contiguous(memory_format=torch.channels_last)

    def controlled() -> object:
        skips, middle = control(latent, timesteps, context, hint, **shared)
        residuals = {"down_block_additional_residuals": skips, "mid_block_additional_residual": middle}
        return model(latent, timesteps, context, **residuals, **shared)[0]

    return controlled


def main(network: str, width: str, height: str, mode: str, device: str) -> None:
    # The pipe is for answers alone: libraries' chatter and the compiler's workers get standard error.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    call = build(network, int(width), int(height), device)
    if mode == "compiled":
        call = torch.compile(call)
    for _ in range(3):
        call()
    torch.get_device_module(device).synchronize()
    torch.cuda.empty_cache()
    print("warm", file=answers, flush=True)
    if not sys.stdin.readline():
        return
    times = {mode: median_ms(call, device)}
    if device == "cuda":
        times[f"{mode}, CUDA graph"] = median_ms(as_cuda_graph(call), device)
    pictures = PICTURES if network.endswith("+batch") else 1
    print(json.dumps({name: ms / pictures for name, ms in times.items()}), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
