"""One job on loaded programs: text, then for each seed sampling and decoding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from sdcli.errors import NumericError
from sdcli.kernels.backend import Array, Backend, Program, Progress
from sdcli.kernels.weights import Floats
from sdcli.models.model import Conditioning, Model
from sdcli.pipeline import pixels
from sdcli.pipeline.conditioning import conditionings
from sdcli.pipeline.job import Job
from sdcli.pipeline.report import Report
from sdcli.pipeline.stages import encoder_stage
from sdcli.sampling import noise, samplers
from sdcli.sampling.denoiser import Denoiser
from sdcli.sampling.schedules import NoiseLevels


@dataclass(frozen=True)
class PassInputs:
    """What one pass is given, the same for every seed. It is kept on the host, so no other stage pays for it."""

    step_invariant: Mapping[str, Floats]
    start: Floats | None = None  # the input picture's latent
    repaint: Floats | None = None  # 1 on the latent cells under the mask


@dataclass(frozen=True)
class Pipeline:
    backend: Backend
    programs: Mapping[str, Program]
    model: Model
    levels: NoiseLevels
    job: Job
    report: Report
    progress: Progress

    def settings(self) -> dict[str, PassInputs]:
        with self.report.timing("text"):
            chunks = [[token for token, _ in chunk] for prompt in self.job.prompts for chunk in prompt]
            outputs = self._run("text", self.model.text_inputs(chunks))
            prompts = conditionings(self.job, outputs, self.model.encoder_names)
        return {name: self._setting(name, prompts) for name in self.job.passes}

    def picture(self, settings: Mapping[str, PassInputs], seed: int) -> Image.Image:
        with self.report.timing("sampling"):
            latent = self._sample("sampling", settings["sampling"], settings["sampling"].start, seed)
            if second := self.job.passes.get("hires"):
                larger = pixels.enlarge(latent, second.canvas[0] // 8, second.canvas[1] // 8)
                latent = self._sample("hires", settings["hires"], larger, seed)
        with self.report.timing("decode"):
            values = self._run("decode", {"latent": latent})["picture"]
        image = pixels.to_image(values, self.job.last_pass.size)
        if (original := self.job.picture) is not None:
            image = image if self.job.mask is None else Image.composite(image, original, self.job.mask)
            image.info = dict(original.info)
        return image

    def _setting(self, name: str, prompts: Sequence[Conditioning]) -> PassInputs:
        job, canvas = self.job, self.job.passes[name].canvas
        with self.report.timing("text"):
            step_invariant = self.model.step_invariant_inputs(prompts, *canvas, job.cfg_scale)
        if job.picture is None and not self.model.inpaints:
            return PassInputs(step_invariant)

        def encode(picture: Floats) -> Floats:
            return self.model.latent_from(self._run(encoder_stage(name), {"picture": picture})["moments"])

        with self.report.timing("encode"):
            blank = np.zeros((1, *canvas, 3), np.float32)
            picture = blank if job.picture is None else pixels.picture_values(job.picture, canvas)
            mask = blank[..., :1] + 1 if job.mask is None else pixels.mask_values(job.mask, canvas)
            repaint = pixels.latent_mask(mask)
            if self.model.inpaints:
                step_invariant["inpaint"] = np.concatenate(
                    [repaint, encode(np.where(mask > 0, blank, picture))], axis=3
                )
            start = None if job.picture is None else encode(picture)
            return PassInputs(step_invariant, start, None if job.mask is None else repaint.repeat(4, axis=3))

    def _sample(self, name: str, setting: PassInputs, start: Floats | None, seed: int) -> Floats:
        job, upload = self.job, self.backend.upload
        (height, width), sigmas = job.passes[name].canvas, job.passes[name].sigmas
        draws = noise.draws(job.request.rng, seed, height // 8, width // 8)
        masked = None
        if setting.repaint is not None and start is not None:
            masked = upload(setting.repaint), upload(np.where(setting.repaint > 0, np.float32(0), start))
        denoiser = Denoiser(
            self.backend,
            self.programs[name],
            {key: upload(values) for key, values in setting.step_invariant.items()},
            self.levels,
            self.model.settings.prediction,
            job.cfg_scale,
            job.request.cfg_rescale,
            masked,
        )
        process = samplers.Process(denoiser, self.backend.weighted_sum, lambda: upload(next(draws)))
        first = next(draws) * np.float32(sigmas[0])
        x, steps = upload(first if start is None else first + start), len(sigmas) - 1
        self.progress(name, 0, steps)
        for done, latest in enumerate(samplers.BY_NAME[job.sampler](process, x, sigmas), 1):
            x = latest
            self.progress(name, done, steps)
        self.report.steps += steps
        return self._download(name, x)

    def _run(self, stage: str, inputs: Mapping[str, Floats]) -> dict[str, Floats]:
        outputs = self.programs[stage](**{name: self.backend.upload(values) for name, values in inputs.items()})
        return {name: self._download(stage, array) for name, array in outputs.items()}

    def _download(self, stage: str, array: Array) -> Floats:
        values = self.backend.download(array)
        if not np.isfinite(values).all():
            raise NumericError(
                f"The {stage} stage gave NaN or infinity, so no picture was made. "
                "The model or a LoRA may be damaged, or a weight far too large."
            )
        return values
