"""PSNR of a trained VAE's decode alone against diffusers in fp32, on the latent of a photograph.

    python -m benchmarks.decoders stabilityai/sdxl-vae photograph.png [cpu | ARCH ...]

`accuracy --vae` adds the UNet's rounding, which a decoder amplifies. Needs torch and diffusers.
"""

import sys

import numpy as np
import torch
from diffusers import AutoencoderKL
from PIL import Image

from benchmarks.common import as_bytes, psnr
from sdcli.kernels.backend import Stage
from sdcli.kernels.devices import open_cpu, open_cuda
from sdcli.models.load import load_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def encode(vae: AutoencoderKL, path: str) -> torch.Tensor:
    pixels = np.asarray(Image.open(path).convert("RGB"), np.float32) / 127.5 - 1
    return vae.encode(torch.tensor(pixels, device=DEVICE).permute(2, 0, 1)[None]).latent_dist.mean


@torch.no_grad()
def main(source: str, path: str, *archs: str) -> None:
    torch.backends.cudnn.allow_tf32 = False
    vae, model = AutoencoderKL.from_pretrained(source).to(DEVICE), load_model("demo", vae=source)
    latent = encode(vae, path)
    want = as_bytes(vae.decode(latent).sample.permute(0, 2, 3, 1).cpu().numpy())
    scaled = model.settings.latent_scale * latent.permute(0, 2, 3, 1).contiguous().cpu().numpy()
    for arch in archs or ("native", "sm_86", "sm_75"):
        backend = open_cpu() if arch == "cpu" else open_cuda(arch=None if arch == "native" else arch)
        plan = backend.plan({"decode": Stage(model.decoder_graph(*want.shape[1:3]))})
        picture = backend.load(plan).programs["decode"](latent=backend.upload(scaled))["picture"]
        error = as_bytes(backend.download(picture)) - want
        print(f"{arch}: {psnr(error):.1f} dB, at most {np.abs(error).max():.0f}/255 off")


if __name__ == "__main__":
    main(*sys.argv[1:])
