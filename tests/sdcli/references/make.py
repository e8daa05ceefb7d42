"""Remake the stored references: `python -m tests.sdcli.references.make`.

Needs torch, diffusers, transformers, torchsde, torchdiffeq and scipy, and k-diffusion without its other dependencies.
Where diffusers has a pipeline with webui's mathematics, that is the reference. Otherwise its networks run under
k-diffusion, as they do in webui.
"""

import json
import sys
from functools import partial
from importlib import import_module, util
from itertools import count, pairwise
from types import SimpleNamespace
from unittest.mock import MagicMock

import diffusers
import numpy as np
import torch
from PIL import Image
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

from tests.references import make as networks
from tests.references import oracle
from tests.references.cases import VAE, small_model
from tests.sdcli.references import cases


def import_k_diffusion():
    """Its two modules of mathematics, without the training code that its package imports."""
    sys.modules["k_diffusion"] = util.module_from_spec(util.find_spec("k_diffusion"))
    sys.modules["torchvision.transforms"] = MagicMock()
    modules = import_module("k_diffusion.sampling"), import_module("k_diffusion.external")
    del sys.modules["torchvision.transforms"]
    return modules


sampling, external = import_k_diffusion()


def sample(sampler, denoiser, x, sigmas, draw, eta=1, tree=None):
    extra = {"eta": eta} if sampler in cases.NOISY else {}
    if tree:
        extra["noise_sampler"] = tree
    elif sampler == "dpm++sde":
        halves = []

        def brownian(start, end):  # asked for half of a step, then for the whole
            if not halves:
                halves.append((end, draw()))
                return halves[0][1]
            middle, first = halves.pop()
            return ((start - middle).sqrt() * first + (middle - end).sqrt() * draw()) / (start - end).sqrt()

        extra["noise_sampler"] = brownian
    elif sampler.endswith(("_a", "sde")):
        extra["noise_sampler"] = lambda start, end: draw()
    return getattr(sampling, f"sample_{cases.SAMPLERS[sampler]}")(denoiser, x, sigmas, disable=True, **extra)


def toy_result(sampler, eta):
    draws = map(torch.tensor, cases.toy_draws())
    sigmas = torch.tensor(cases.SIGMAS, dtype=torch.float64)
    return sample(sampler, cases.toy_denoiser, next(draws) * sigmas[0], sigmas, draws.__next__, eta).flatten().tolist()


def brownian_tree(x, sigmas, seed):
    """With webui's patch, which has torchsde draw from the chosen source."""

    def normals(size, dtype, device, seed):
        return torch.randn(size, generator=torch.Generator().manual_seed(int(seed))).to(dtype)

    import_module("torchsde._brownian.brownian_interval")._randn = normals
    return sampling.BrownianTreeNoiseSampler(x, sigmas[sigmas > 0].min(), sigmas.max(), seed=[seed])


def varied(noise, other, strength):
    angle = torch.cosine_similarity(noise, other, dim=2).acos()[:, :, None]
    return (((1 - strength) * angle).sin() * noise + (strength * angle).sin() * other) / angle.sin()


def by_ddim(unet, request, draw):
    """diffusers' steps at webui's levels, which leave out the last."""
    scheduler = diffusers.DDIMScheduler(**oracle.BETAS, clip_sample=False)
    scheduler.set_timesteps(request["steps"])
    x = draw()
    for t in scheduler.timesteps[:-1]:
        x = scheduler.step(unet(x, t), t, x, eta=request["eta"], variance_noise=draw()).prev_sample
    return x


def small_pipeline(name):
    model = small_model(name)

    def encoder(network, kind, width, activation):
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
        config = CLIPTextConfig(**sizes, num_hidden_layers=3, num_attention_heads=width // 64, hidden_act=activation)
        return networks.filled(kind(config), model, network)

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    vae = diffusers.AutoencoderKL(block_out_channels=VAE.channels, scaling_factor=model.family.latent_scale, **blocks)
    parts = {
        "vae": networks.filled(vae, model, "vae"),
        "unet": networks.build_unet(name, model),
        "text_encoder": encoder("text", CLIPTextModel, 64, "quick_gelu"),
        "tokenizer": oracle.clip_tokenizer(),
        "scheduler": oracle.scheduler("euler"),
    }
    if name == "sdxl":
        second = encoder("text2", CLIPTextModelWithProjection, 128, "gelu")
        return diffusers.StableDiffusionXLPipeline(
            **parts, text_encoder_2=second, tokenizer_2=oracle.clip_tokenizer("!")
        )
    return diffusers.StableDiffusionPipeline(**parts, safety_checker=None, feature_extractor=None)


def by_diffusers(pipeline, request):
    if pipeline.unet.config.time_cond_proj_dim:
        pipeline.scheduler = diffusers.LCMScheduler(**oracle.BETAS)
        sigma = (1 / pipeline.scheduler.alphas_cumprod[-1] - 1).sqrt()
        pipeline.scheduler.init_noise_sigma = sigma / (1 + sigma**2).sqrt()  # webui starts from sigma * noise
    else:
        pipeline.scheduler = diffusers.EulerDiscreteScheduler(**oracle.BETAS, timestep_spacing="trailing")
    return pipeline(
        **{key: request.get(key) for key in ("prompt", "negative_prompt", "width", "height")},
        num_inference_steps=request["steps"],
        guidance_scale=request["cfg_scale"],
        generator=torch.Generator().manual_seed(request["seed"]),
    ).images[0]


def context(pipeline, prompt):
    def chunk(*runs):
        ids = pipeline.tokenizer(" ".join(word for word, _ in runs), padding="max_length", return_tensors="pt")
        z = pipeline.text_encoder(ids.input_ids)[0]
        weighted = z * torch.tensor([1, *(weight for _, weight in runs), *[1] * (76 - len(runs))])[:, None]
        return weighted * z.mean() / weighted.mean()

    if "BREAK" in prompt:
        return torch.cat([chunk(("a", 1), ("frog", 1.3)), chunk(("red", 1 / 1.1))], 1)
    return chunk((prompt, 1))


def by_k_diffusion(pipeline, name, request):
    v_zero_snr, calls, negatives = name == "v-zero-snr", count(), []
    vae, (height, width) = pipeline.vae, (request["height"], request["width"])
    if request.get("circular"):
        networks.wrapped(vae), networks.wrapped(pipeline.unet)
    as_typed = [(1, [request["prompt"]] * 99), (None, [request.get("negative_prompt", "")] * 99)]
    *parts, (_, negative_texts) = cases.SPELLED_OUT.get(name, as_typed)

    def encode(values):
        return vae.encode(values).latent_dist.mean * vae.config.scaling_factor

    picture, mask = torch.zeros(1, 3, height, width), torch.ones(1, 1, height, width)
    if "init_img" in request:
        picture = pipeline.image_processor.preprocess(cases.input_picture())
    if "mask" in request:
        mask = torch.tensor(np.array(cases.mask()) / 255).float()[None, None]
    start, cells = encode(picture), torch.nn.functional.interpolate(mask, scale_factor=1 / 8)
    extra = [cells, encode(picture * (1 - mask))] if pipeline.unet.config.in_channels == 9 else []

    def guided(x, t, cond=None):
        call = next(calls)
        contexts = [context(pipeline, texts[call]) for _, texts in parts]
        rows = torch.arange(max(each.shape[1] for each in contexts))
        contexts = [each[:, rows.clamp(max=each.shape[1] - 1)] for each in contexts]
        contexts.append(context(pipeline, negative_texts[call]))
        *positives, negative = (pipeline.unet(torch.cat([x, *extra], 1), t, each).sample for each in contexts)
        negatives.append(negative)
        leads = (weight * (positive - negative) for (weight, _), positive in zip(parts, positives, strict=True))
        mixed = negative + request["cfg_scale"] * sum(leads)
        rescale = diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion.rescale_noise_cfg
        return rescale(mixed, positives[0], request.get("cfg_rescale", 0))

    signal = diffusers.DDIMScheduler(**oracle.BETAS, rescale_betas_zero_snr=v_zero_snr).alphas_cumprod
    signal = signal.clamp(min=4.8973451890853435e-08)
    wrapper = external.CompVisVDenoiser if v_zero_snr else external.CompVisDenoiser
    unet = wrapper(SimpleNamespace(apply_model=guided, alphas_cumprod=signal))

    def denoiser(x, sigma):
        return torch.lerp(start, unet(x, sigma, cond=None), cells) if "mask" in request else unet(x, sigma, cond=None)

    def schedule(steps):
        if request.get("scheduler") == "simple":
            return sampling.append_zero(unet.sigmas.flip(0)[:: 1000 // steps])
        if request["sampler"] == "dpm2":
            longer = sampling.get_sigmas_karras(steps + 1, unet.sigma_min, unet.sigma_max)
            return torch.cat([longer[:-2], longer[-1:]])
        if request["sampler"] in ("dpm++2m", "dpm++sde"):
            return sampling.get_sigmas_karras(steps, unet.sigma_min, unet.sigma_max)
        return unet.get_sigmas(steps)

    def run(latent, sigmas):
        def source(seed):
            return partial(torch.randn, latent.shape, generator=torch.Generator().manual_seed(seed))

        draw, tree = source(request["seed"]), None
        if request["sampler"] == "ddim":
            return by_ddim(guided, request, draw)
        noise = draw()
        if "subseed" in request:
            noise = varied(noise, source(request["subseed"])(), request["subseed_strength"])
        if "ensd" in request:
            draw = source(request["seed"] + request["ensd"])
        if "sde_noise" in request:
            tree = brownian_tree(latent, schedule(request["steps"]), request["seed"])
        x = latent + noise * sigmas[0]
        if request["sampler"] != "euler_a_cfg_pp":
            return sample(request["sampler"], denoiser, x, sigmas, draw, request.get("eta", 1), tree)
        for sigma, target in pairwise(sigmas):
            down, up = sampling.get_ancestral_step(sigma, target)
            x = denoiser(x, sigma[None]) + down * negatives[-1] + up * draw()
        return x

    steps = request["steps"]
    if "init_img" in request:
        latent = run(start, schedule(steps)[steps - int(request.get("strength", 0.75) * steps) - 1 :])
    else:
        latent = run(torch.zeros_like(start), schedule(steps))
    if request.get("hires"):
        size, steps = (request["hires_height"] // 8, request["hires_width"] // 8), request["hires_steps"]
        longer = int(steps / 0.7)
        latent = run(torch.nn.functional.interpolate(latent, size, mode="bilinear"), schedule(longer)[longer - steps :])
    image = pipeline.image_processor.postprocess(vae.decode(latent / vae.config.scaling_factor).sample)[0]
    return Image.composite(image, cases.input_picture(), cases.mask()) if "mask" in request else image


@torch.no_grad()
def main():
    toys = (f'"{sampler} {eta}": {json.dumps(toy_result(sampler, eta))}' for sampler, eta in cases.TOYS)
    (cases.FOLDER / "samplers.json").write_text("{\n" + ",\n".join(toys) + "\n}\n")
    for name, (model, settings) in cases.PICTURES.items():
        pipeline, request = (
            oracle.demo_pipeline() if model == "demo" else small_pipeline(model),
            cases.COMMON | settings,
        )
        has_pipeline = model in ("sdxl", "lcm")
        image = by_diffusers(pipeline, request) if has_pipeline else by_k_diffusion(pipeline, name, request)
        image.save(cases.FOLDER / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main()
