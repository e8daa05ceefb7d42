"""The graphs that a job runs. Recent ones are kept, since back ends know a plan or a program by its graph."""

from functools import cache, lru_cache, partial

from sdcli.kernels.backend import Method, Stage
from sdcli.models.model import Model
from sdcli.models.tokenizer import CHUNK_TOKENS
from sdcli.pipeline.job import Job

CHUNK_ROWS = CHUNK_TOKENS + 2
_LATENTS_HELD = 10  # by the most demanding sampler, with a mask


class Networks:
    def __init__(self, model: Model) -> None:
        self.model = model
        recent = lru_cache(8)
        self._text, self._unet, self._vae = (recent(partial(build, model)) for build in (_text, _unet, _vae))

    def stages(self, job: Job) -> dict[str, Stage]:
        """In the order in which they first run."""
        request = job.request
        vae_method = request.vae_conv_method or request.conv_method
        tokens = CHUNK_ROWS * max(map(len, job.prompts))
        stages = {"text": self._text(sum(map(len, job.prompts)), request.clip_skip)}
        for name, each in job.passes.items():
            if job.picture is not None or self.model.inpaints:
                stages[encoder_stage(name)] = self._vae(True, each.canvas, request.circular, vae_method)
            stages[name] = self._unet(each.canvas, tokens, job.guided, request.circular, request.conv_method)
        return stages | {"decode": self._vae(False, job.last_pass.canvas, request.circular, vae_method)}


def encoder_stage(pass_name: str) -> str:
    return "encode" if pass_name == "sampling" else f"{pass_name}_encode"


def _text(model: Model, chunks: int, clip_skip: int | None) -> Stage:
    return Stage(model.text_graph(chunks, clip_skip))


def _unet(model: Model, canvas: tuple[int, int], tokens: int, guided: bool, circular: bool, method: Method) -> Stage:
    build = partial(model.unet_graph, *canvas, tokens, guided=guided, circular=circular)
    latent_bytes = (canvas[0] // 8) * (canvas[1] // 8) * 4 * 4
    leaner = cache(partial(build, sequential_cfg=True)) if guided else None
    return Stage(build(), method, leaner, _LATENTS_HELD * latent_bytes)


def _vae(model: Model, encodes: bool, canvas: tuple[int, int], circular: bool, method: Method) -> Stage:
    return Stage((model.encoder_graph if encodes else model.decoder_graph)(*canvas, circular=circular), method)
