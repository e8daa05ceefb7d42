"""A model on a device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path

from sdcli.errors import NumericError
from sdcli.kernels.backend import Plan, Progress
from sdcli.models.adapters.lora import Lora, with_loras
from sdcli.models.containers.reader import open_file
from sdcli.models.model import Model
from sdcli.models.upscaler import upscaler_cache
from sdcli.pictures.record import Record
from sdcli.pipeline.checker import Checker
from sdcli.pipeline.choices import chosen, templates_of, without_wildcards
from sdcli.pipeline.device import Device
from sdcli.pipeline.events import Event, Listener, NoticeEvent
from sdcli.pipeline.job import Job, graph_cache
from sdcli.pipeline.picture import Picture, UsedFile
from sdcli.pipeline.recipe import steps_for
from sdcli.pipeline.repainting import Repainting, read_repainting
from sdcli.pipeline.report import Report
from sdcli.pipeline.settle import Settled, settle
from sdcli.prompts.chunks import PromptReader
from sdcli.prompts.library import Library
from sdcli.prompts.syntax import lora_tags
from sdcli.prompts.wildcards import Wildcards
from sdcli.request import Request


@dataclass(frozen=True)
class Result:
    pictures: list[Picture]
    report: Report


class Engine:
    """Made by `sdcli.load`. Use it from one thread at a time."""

    def __init__(
        self,
        model: Model,
        device: Device,
        *,
        loras: Library,
        embeddings: Library,
        wildcards: Path | None,
        model_options: Mapping[str, str],
        notify: Callable[[str], None],
    ) -> None:
        self.model, self.device = model, device
        self._loras, self._model_options, self._notify = loras, model_options, notify
        self._reader, self._graphs = PromptReader(model, embeddings), graph_cache()
        self._wildcards = partial(Wildcards, wildcards)
        self._with_loras = lru_cache(3)(partial(with_loras, model))
        self._upscalers = upscaler_cache()

    def generate(self, request: Request, progress: Progress | None = None, *, listen: Listener | None = None) -> Result:
        report = Report()
        with report.timing("total"):
            return Result(list(self.stream(request, report, progress, listen=listen)), report)

    def stream(
        self,
        request: Request,
        report: Report | None = None,
        progress: Progress | None = None,
        *,
        listen: Listener | None = None,
    ) -> Iterator[Picture]:
        """The pictures one by one, holding none of them. What they take is added to `report`."""
        report = report or Report()

        def emit(event: Event) -> None:
            if isinstance(event, NoticeEvent):
                self._notify(event.text)
            elif progress:
                progress(event.task, event.done, event.total)
            if listen:
                listen(event)

        tell_once = cache(lambda text: emit(NoticeEvent(text)))
        with report.timing("load"):
            repainting = read_repainting(request, self.model.settings.size, tell_once)
        for each in without_wildcards(request, self._wildcards(tell_once)):
            yield from self._pictures(each, repainting, report, emit, tell_once)

    def _pictures(
        self,
        request: Request,
        repainting: Repainting | None,
        report: Report,
        emit: Listener,
        notify: Callable[[str], None],
    ) -> Iterator[Picture]:
        with report.timing("load"):
            settle_with_loras = self._settling(request)
        with report.timing("text"):
            settled = settle_with_loras(request, notify=notify, repainting=repainting)
        with report.timing("compile"):
            job = self._job(settled)
        used = self._used_files(settled)

        def draw(job: Job, single: Request) -> Picture:
            seed = single.seed or 0
            with _unchanged(used):
                runner = job.load(self.device, report, emit)
                sources = [each.source() for each in used]  # starts now that the files are in the page cache
                image = job.run(runner, seed, single.subseed or 0)
                return Picture(image, seed, single, sources, self._model_options, bool(request.scheduler))

        for index in range(request.batch_count):
            single = settled.request.single(index)
            try:
                yield draw(job, single)
                continue
            except NumericError as error:  # it holds arrays on the device, so the second try waits until it is gone
                if not error.half_sums:
                    raise
            notify(f"Seed {single.seed} gave NaN or infinity with sums in fp16, so it is drawn again in fp32 sums.")
            report.add(Report(concessions=["drew again with --precision fp32-sums after an overflow"]))
            single = replace(single, precision="fp32-sums")
            with report.timing("compile"):
                again = self._job(settle_with_loras(single, notify=lambda repeated: None, repainting=repainting))
            yield draw(again, single)

    def settle(self, request: Request) -> Request:
        """The request with this model's defaults written out, and a seed drawn if it has none. Wildcards stay."""
        settled = settle(chosen(request, self._wildcards(self._notify)), self.model, self._reader, self._notify).request
        return replace(settled, **templates) if (templates := templates_of(request)) else settled

    def record(self, request: Request, *, hashes: bool = True) -> Record:
        """What the first picture would hold, without drawing it. Waits for the hashes of files that are new."""
        request = chosen(request, self._wildcards(lambda notice_of_the_run: None))
        settled = self._settling(request)(request, notify=lambda notice_of_the_run: None)
        sources = [each.source(hashed=hashes) for each in self._used_files(settled)]
        return Record(settled.request.recorded(), tuple(each.awaited() for each in sources), self._model_options)

    def job(self, request: Request) -> Job:
        request = chosen(request, self._wildcards(self._notify))
        return self._job(self._settling(request)(request, notify=self._notify))

    def plan(self, request: Request) -> Plan:
        """Each layer's method and the memory needed, or MemoryShortage. Loads no weights."""
        stages = self.job(request).stages
        plan: Plan = self.device.backend.plan(stages)
        return plan

    def checker(self) -> Checker:
        return Checker(self.model, self._loras, self._reader, self._wildcards(self._notify), self._notify)

    def _job(self, settled: Settled) -> Job:
        steps = [*steps_for(settled, self._upscalers)]
        return Job(steps, self._graphs, settled.repainting.picture if settled.repainting else None)

    def _settling(self, request: Request) -> Callable[..., Settled]:
        """`settle`, for the model with each pass's LoRAs."""
        models = [self._with_loras(self._loras_of(prompt)) for prompt in request.prompts]
        return partial(settle, model=models[0], reader=self._reader, second_model=models[-1])

    def _loras_of(self, prompt: str) -> tuple[Lora, ...]:
        tags = [(self._loras.find(tag.name), tag) for tag in lora_tags(prompt)]
        return tuple(Lora(open_file(path), tag.text_strength, tag.unet_strength) for path, tag in tags)

    def _used_files(self, settled: Settled) -> list[UsedFile]:
        loras = dict.fromkeys(each.contents.file for text in settled.request.prompts for each in self._loras_of(text))
        upscalers = {role: self._upscalers(source) for role, source in settled.request.upscalers.items()}
        names = {"model": self.model.name, "vae": self.model.vae_name}
        return [
            *(UsedFile(role, files, names.get(role)) for role, files in self.model.files.items()),
            *(UsedFile("lora", [file]) for file in loras),
            *(UsedFile("embedding", [file]) for file in settled.embeddings),
            *(UsedFile(role, upscaler.files, upscaler.name) for role, upscaler in upscalers.items()),
            *(UsedFile(role, addon.files, addon.name) for role, addon in settled.first.controls.addons()),
        ]


@contextmanager
def _unchanged(used: list[UsedFile]) -> Iterator[None]:
    """A file that is overwritten meanwhile gives wrong values. That is then the error, whatever else failed."""
    try:
        yield
    finally:
        for each in used:
            for file in each.files:
                file.check()
