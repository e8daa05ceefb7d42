"""diffusers in fp32, set up to follow webui's mathematics. Needs torch, diffusers and transformers."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from diffusers import (
    DPMSolverMultistepScheduler,
    EulerAncestralDiscreteScheduler,
    EulerDiscreteScheduler,
    StableDiffusionPipeline,
)
from transformers import CLIPTokenizer

from sdcli.models.identify.checkpoint import DEMO

BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


class UnroundedDpm(DPMSolverMultistepScheduler):
    """diffusers rounds the timesteps of a Karras schedule, and starts from slightly more noise."""

    def set_timesteps(self, num_inference_steps, device=None):
        super().set_timesteps(num_inference_steps, device)
        log_sigmas = np.log((1 / self.alphas_cumprod.numpy() - 1) ** 0.5)
        self.timesteps = torch.tensor(self._sigma_to_t(self.sigmas[:-1].numpy(), log_sigmas), device=device).float()
        self.init_noise_sigma = float(self.sigmas[0] / (1 + self.sigmas[0] ** 2) ** 0.5)


def scheduler(sampler, prediction="epsilon"):
    if sampler == "dpm++2m":
        return UnroundedDpm(**BETAS, prediction_type=prediction, use_karras_sigmas=True)
    kind = {"euler": EulerDiscreteScheduler, "euler_a": EulerAncestralDiscreteScheduler}[sampler]
    return kind(**BETAS, prediction_type=prediction)


def clip_tokenizer(pad_token="<|endoftext|>"):
    merges = (DEMO.parent / "clip_merges.txt").read_text(encoding="utf-8").splitlines()
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(code) for code in [*printable, *range(256, 512 - len(printable))]]
    tokens = [*alphabet, *(letter + "</w>" for letter in alphabet), *(merge.replace(" ", "") for merge in merges)]
    vocabulary = {token: index for index, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    with TemporaryDirectory() as folder:
        Path(folder, "vocab.json").write_text(json.dumps(vocabulary))
        Path(folder, "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), encoding="utf-8")
        return CLIPTokenizer.from_pretrained(folder, pad_token=pad_token, model_max_length=77)


def demo_pipeline(**replacements):
    return StableDiffusionPipeline.from_pretrained(DEMO, tokenizer=clip_tokenizer(), **replacements).to(torch.float32)


def draw(pipeline, *, sampler, seed, steps, cfg_scale, prediction="epsilon", **request):
    pipeline.scheduler = scheduler(sampler, prediction)
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator("cpu").manual_seed(seed)
    return pipeline(**request, num_inference_steps=steps, guidance_scale=cfg_scale, generator=generator).images[0]
