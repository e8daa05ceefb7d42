"""A model on a device."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from sdcli.kernels.backend import Backend, Plan, Program, Progress, Stage
from sdcli.models.adapters.lora import Lora, with_loras
from sdcli.models.containers.reader import open_file
from sdcli.models.model import Model
from sdcli.pipeline.job import Job, settle
from sdcli.pipeline.picture import PendingSource, Picture
from sdcli.pipeline.report import Report, memory_in_mib
from sdcli.pipeline.stages import Networks
from sdcli.pipeline.steps import Pipeline
from sdcli.prompts.chunks import PromptReader
from sdcli.prompts.library import Library
from sdcli.prompts.syntax import parse
from sdcli.request import Request
from sdcli.sampling.schedules import ALIGNED_SD, ALIGNED_SDXL, NoiseLevels
from sdcli.settings.sampling import SEEDS


@dataclass(frozen=True)
class Result:
    pictures: list[Picture]
    report: Report


@dataclass(frozen=True)
class _Resident:
    stages: Mapping[str, Stage]
    needs: Report  # the plan's memory and concessions
    programs: Mapping[str, Program]


class Engine:
    """Made by `sdcli.load`. Use it from one thread at a time."""

    def __init__(
        self,
        model: Model,
        backend: Callable[[], Backend],
        *,
        loras: Library,
        embeddings: Library,
        model_options: Mapping[str, str],
        notify: Callable[[str], None],
    ) -> None:
        self.model = model
        self._backend, self._loras, self._model_options, self._notify = backend, loras, model_options, notify
        self._reader = PromptReader(model, embeddings)
        self._levels = NoiseLevels(model.settings.zero_snr, ALIGNED_SDXL if model.family.name == "sdxl" else ALIGNED_SD)
        self._networks = lru_cache(3)(partial(_networks, model))
        self._resident: _Resident | None = None

    @property
    def backend(self) -> Backend:
        """Waits until the device is open."""
        return self._backend()

    def generate(self, request: Request, progress: Progress | None = None) -> Result:
        report = Report()
        with report.timing("total"):
            return Result(list(self.stream(request, report, progress)), report)

    def stream(
        self, request: Request, report: Report | None = None, progress: Progress | None = None
    ) -> Iterator[Picture]:
        """The pictures one by one, holding none of them. What they take is added to `report`."""
        report, progress = report or Report(), progress or (lambda task, done, total: None)
        with report.timing("text"):
            job = self._settle(request)
        with report.timing("load"):
            loras = self._loras_of(request)
            networks = self._networks(loras)
        with report.timing("compile"):
            stages = networks.stages(job)
        with report.timing("load"):
            report.device = self.backend.name

        settings = None
        for index in range(request.batch_count):
            seed = (job.seed + index) % SEEDS
            if (image := job.unchanged_picture) is None:
                programs = self._load(stages, report, progress)
                sources = self._sources(job, loras)  # starts the hashing, now that the files are in the page cache
                pipeline = Pipeline(self.backend, programs, networks.model, self._levels, job, report, progress)
                settings = settings or pipeline.settings()
                image = pipeline.picture(settings, seed)
            else:
                image, sources = image.copy(), self._sources(job, loras)
            yield Picture(image, seed, job.request.single(index), sources, self._model_options)

    def settle(self, request: Request) -> Request:
        """The request with this model's defaults written out, and a seed drawn if it has none."""
        return self._settle(request).request

    def stages(self, request: Request) -> dict[str, Stage]:
        return self._networks(self._loras_of(request)).stages(self._settle(request))

    def plan(self, request: Request) -> Plan:
        """Each layer's method and the memory needed, or MemoryShortage. Loads no weights."""
        stages = self.stages(request)
        plan: Plan = self.backend.plan(stages)
        return plan

    def files(self, request: Request) -> list[Path]:
        """All that the request's pictures depend on."""
        prompts = (request.prompt, request.negative_prompt)
        return [
            *(file.path for files in self.model.files.values() for file in files),
            *(lora.contents.file.path for lora in self._loras_of(request)),
            *(file.path for prompt in prompts for file in self._reader.read(parse(prompt))[1]),
            *(path for path in request.named("picture") if isinstance(path, Path)),
        ]

    def _settle(self, request: Request) -> Job:
        return settle(request, self.model, self._levels, self._reader, self._notify)

    def _loras_of(self, request: Request) -> tuple[Lora, ...]:
        tags = [(self._loras.find(tag.name), tag) for tag in parse(request.prompt).loras]
        return tuple(Lora(open_file(path), tag.text_strength, tag.unet_strength) for path, tag in tags)

    def _load(self, stages: Mapping[str, Stage], report: Report, progress: Progress) -> Mapping[str, Program]:
        if self._resident is None or self._resident.stages != stages:
            with report.timing("compile"):
                plan = self.backend.plan(stages)
            self._resident = None  # a load that fails may have evicted the last one
            with report.timing("load"):
                loaded = self.backend.load(plan, progress)
                self.backend.synchronize()
            report.timings["load_s"] -= loaded.compile_s
            report.timings["compile_s"] += loaded.compile_s
            needs = Report(memory=memory_in_mib(plan.memory), concessions=list(plan.concessions))
            self._resident = _Resident(stages, needs, loaded.programs)
        report.add(self._resident.needs)
        return self._resident.programs

    def _sources(self, job: Job, loras: tuple[Lora, ...]) -> list[PendingSource]:
        lora_files = [lora.contents.file for lora in loras]
        names = {"model": self.model.name, "vae": self.model.vae_name}
        return [
            *(
                PendingSource(role, names.get(role) or files[0].path.stem, files[0].short_hash() if files else None)
                for role, files in self.model.files.items()
            ),
            *(PendingSource("lora", file.path.stem, file.short_hash(lora=True)) for file in lora_files),
            *(PendingSource("embedding", file.path.stem, file.short_hash()) for file in job.embeddings),
        ]


def _networks(model: Model, loras: tuple[Lora, ...]) -> Networks:
    return Networks(with_loras(model, loras))
