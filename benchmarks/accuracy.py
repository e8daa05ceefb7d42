"""PSNR of sdcli's pictures against diffusers in fp32, on the demo model or on a full-size file of seeded weights.

    python -m benchmarks.accuracy sd1 --steps 4 --run="--conv-method im2col" --run="--arch sm_75"
    python -m benchmarks.accuracy sdxl --control full promax plus

Needs torch, diffusers and transformers, and no network. diffusers runs on the GPU if torch has one, with TF32 off.
"""

import argparse
import ctypes
import gc
import platform
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from diffusers import AutoencoderKL, StableDiffusionPipeline, StableDiffusionXLPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

from benchmarks import control_cases
from benchmarks.common import difference, psnr
from benchmarks.peer import UNETS, VAE
from sdcli.kernels.weights import Stored
from sdcli.models.export import export
from sdcli.models.identify.checkpoint import Checkpoint
from sdcli.models.load import assemble
from tests.references import oracle

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {"demo": 256, "sd1": 512, "sd2": 768, "sdxl": 1024}
SD2_UNET = {"cross_attention_dim": 1024, "attention_head_dim": (5, 10, 20, 20), "use_linear_projection": True}
REQUEST = {"prompt": "a fox on a blue background", "negative_prompt": "blurry", "seed": 1, "cfg_scale": 7}


def seeded(build: Callable[[], Any]) -> Any:
    """Weights of fp16 values, scaled so that activations stay near one. No norm is the identity, no bias zero."""
    with torch.device("meta"):
        module = build()
    module.to_empty(device=DEVICE)
    for name, buffer in module.named_buffers():
        assert name.endswith("position_ids")
        buffer.copy_(torch.arange(buffer.numel()))
    for name, parameter in module.named_parameters():
        if parameter.ndim == 1:
            parameter.normal_(float(name.endswith("weight")), 0.1)
        else:
            spread = 0.3 if "embeddings." in name else prod(parameter.shape[1:]) ** -0.5
            parameter.normal_(0, spread / 2 if name == "decoder.conv_out.weight" else spread)
        parameter.copy_(parameter.half())
    if DEVICE == "cpu":
        for layer in module.modules():
            keep_in_halves(layer)
    return module.eval()


def keep_in_halves(layer: Any) -> None:
    """Between its calls, which loses nothing. SDXL with a ControlNet would take 19 GB."""

    def convert(dtype: torch.dtype) -> None:
        layer.weight.data = layer.weight.data.to(dtype)

    if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and layer.weight.numel() > 2**20:
        convert(torch.half)
        layer.register_forward_pre_hook(lambda *_: convert(torch.float))
        layer.register_forward_hook(lambda *_: convert(torch.half))


def seeded_clip(kind: Any, width: int, layers: int, activation: str) -> Any:
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width}
    config = CLIPTextConfig(**sizes, num_hidden_layers=layers, num_attention_heads=width // 64, hidden_act=activation)
    return seeded(lambda: kind(config))


def seeded_pipeline(family: str) -> Any:
    parts = {
        "unet": seeded(lambda: UNet2DConditionModel(**(SD2_UNET if family == "sd2" else UNETS[family]))),
        "vae": seeded(lambda: AutoencoderKL(**VAE, scaling_factor=0.13025 if family == "sdxl" else 0.18215)),
        "text_encoder": seeded_clip(
            CLIPTextModel, *((1024, 23, "gelu") if family == "sd2" else (768, 12, "quick_gelu"))
        ),
        "tokenizer": oracle.clip_tokenizer("!") if family == "sd2" else oracle.clip_tokenizer(),
        "scheduler": oracle.scheduler("euler"),
    }
    if family != "sdxl":
        return StableDiffusionPipeline(
            **parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False
        )
    second = seeded_clip(CLIPTextModelWithProjection, 1280, 32, "gelu")
    return StableDiffusionXLPipeline(
        **parts, text_encoder_2=second, tokenizer_2=oracle.clip_tokenizer("!"), add_watermarker=False
    )


def write_single_file(pipeline: Any, prediction: Any, path: Path) -> None:
    def stored(name: str, tensor: torch.Tensor) -> Stored:
        return Stored(name, tuple(tensor.shape), "F16", lambda: tensor.half().cpu().numpy().reshape(-1).view(np.uint8))

    tensors = {}
    for network, part in {"unet": "unet", "vae": "vae", "text": "text_encoder", "text2": "text_encoder_2"}.items():
        for key, tensor in getattr(pipeline, part).state_dict().items() if hasattr(pipeline, part) else ():
            name = f"{network}.{key.removeprefix('text_model.')}"
            tensors[name] = stored(name, tensor)
    model = assemble(Checkpoint(path.stem, path.stem, "torch", tensors, tensors), {}, prediction=prediction)
    with path.open("wb") as file:
        file.writelines(export(model, "F16", as_gguf=False)[1])


def compare(command: list[str], path: Path, reference: Path) -> str:
    start = time.monotonic()
    done = subprocess.run([*command, "-o", path, "--overwrite"], capture_output=True, text=True, check=False)
    if done.returncode:
        return f"failed:\n{done.stderr[-2000:]}\n"
    error = difference(path, reference)
    return f"{psnr(error):5.1f} dB, at most {np.abs(error).max():3.0f}/255 off, {time.monotonic() - start:5.1f} s"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=SIZES)
    parser.add_argument("--run", action="append", help="options of one sdcli run, as --run='...'; may be repeated")
    parser.add_argument("--size", action="append", metavar="WxH", help="default: the model's own; may be repeated")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--sampler", choices=["euler", "euler_a", "dpm++2m"], default="euler")
    parser.add_argument("--prediction", choices=["eps", "v"], help="default: v for sd2, otherwise eps")
    parser.add_argument("--control", nargs="+", default=[None], metavar="CASE", help=f"of {control_cases.CASES}")
    parser.add_argument("--vae", help="another VAE, as a diffusers folder or a hub id")
    parser.add_argument("--jobs", type=int, default=1, help="sdcli runs at a time")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that runs sdcli")
    parser.add_argument("--pictures", type=Path, help="a folder to keep the pictures in")
    parser.add_argument("--checkpoint", type=Path, help="a .safetensors file to keep the seeded weights in")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("diffusers takes a single step from the least noise, and webui from the most: give 2 or more")
    return arguments


@torch.no_grad()
def main(arguments: argparse.Namespace, scratch: Path) -> int:
    for library in (diffusers, transformers):
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    prediction = arguments.prediction or ("v" if arguments.model == "sd2" else "eps")
    folder = arguments.pictures or scratch
    folder.mkdir(parents=True, exist_ok=True)

    if arguments.model == "demo":
        pipeline, model = oracle.demo_pipeline().to(DEVICE), "demo"
    else:
        pipeline, model = seeded_pipeline(arguments.model), arguments.checkpoint or scratch / "seeded.safetensors"
        write_single_file(pipeline, prediction, model)
    if arguments.vae:
        pipeline.vae = AutoencoderKL.from_pretrained(arguments.vae).to(DEVICE, torch.float32)

    runs = {}
    for control, size in product(arguments.control, arguments.size or ["{0}x{0}".format(SIZES[arguments.model])]):
        width, height = map(int, size.split("x"))
        request = REQUEST | {"width": width, "height": height, "steps": arguments.steps, "sampler": arguments.sampler}
        name, case = "-".join(filter(None, [arguments.model, control, size])), control_cases.Case(pipeline, {}, [])
        if control:
            sizes = (width, height), arguments.steps
            case = control_cases.build(control, arguments.model, pipeline, *sizes, seeded, scratch / name)
        kind = "v_prediction" if prediction == "v" else "epsilon"
        picture = oracle.draw(case.pipeline, **request, **case.request, prediction=kind)
        picture.save(reference := folder / f"{name}-diffusers.png", compress_level=1)
        request |= {"model": model, "prediction": prediction, "rng": "cpu", "vae": arguments.vae}
        command = [arguments.python, "-m", "sdcli", "txt2img", *case.options]
        command += [f"--{key.replace('_', '-')}={value}" for key, value in request.items() if value is not None]
        for index, options in enumerate(arguments.run or [""]):
            path = folder / f"{name}-{index}.png"
            runs[f"{name} {options}"] = command + shlex.split(options), path, reference
        del case
    del pipeline
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # it keeps what torch has freed, and sdcli needs the room
        ctypes.CDLL(None).malloc_trim(0)
    torch.cuda.empty_cache()

    failures = 0
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for title, outcome in zip(runs, pool.map(lambda run: compare(*run), runs.values()), strict=True):
            print(f"{title:<{max(map(len, runs))}}  {outcome}", flush=True)
            failures += outcome.startswith("failed")
    return failures


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        sys.exit(1 if main(parse_arguments(), Path(scratch)) else 0)
