"""A model on a device."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import groupby
from pathlib import Path

from sdcli.errors import Cancelled
from sdcli.kernels.backend import Plan, Progress
from sdcli.kernels.errors import Error
from sdcli.library.library import Library
from sdcli.models.adapters.lora import Lora, with_loras
from sdcli.models.containers.reader import open_file
from sdcli.models.model import Model
from sdcli.models.upscaler import upscaler_cache
from sdcli.pictures.record import Record
from sdcli.pipeline.checker import Checker
from sdcli.pipeline.choices import check_choices, chosen, templates_of, without_wildcards
from sdcli.pipeline.device import Device, without_collecting
from sdcli.pipeline.drawing import Drawer, Drawing, Outcome
from sdcli.pipeline.events import Event, Listener, NoticeEvent
from sdcli.pipeline.groups import as_failure, group_key, group_size
from sdcli.pipeline.job import Job, graph_cache
from sdcli.pipeline.picture import Picture, UsedFile
from sdcli.pipeline.recipe import steps_for
from sdcli.pipeline.repainting import Repainting, read_repainting
from sdcli.pipeline.report import Report
from sdcli.pipeline.settle import Settled, settle
from sdcli.prompts.chunks import PromptReader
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
        library: Library,
        wildcards: Path | None,
        model_options: Mapping[str, str],
        notify: Callable[[str], None],
        batch_size: int | None = None,
    ) -> None:
        self.model, self.device, self.batch_size = model, device, batch_size
        self._library, self._model_options, self._notify = library, model_options, notify
        self._reader, self._graphs = PromptReader(model, library), graph_cache()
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
        """The pictures one by one, holding only their group. What they take is added to `report`."""
        for outcome in self.stream_many([request], progress, listen=listen):
            yield outcome.picture(report)

    def stream_many(
        self, requests: Iterable[Request], progress: Progress | None = None, *, listen: Listener | None = None
    ) -> Iterator[Outcome]:
        """Each picture or its error, in order. Neighbours that differ only in prompts and seeds may share the card."""

        def emit(event: Event) -> None:
            if isinstance(event, NoticeEvent):
                self._notify(event.text)
            elif progress:
                progress(event.task, event.done, event.total)
            if listen:
                listen(event)

        drawer = Drawer(self.device, self.batch_size, self._model_options, emit)
        wildcards = self._wildcards(self._notify)
        for _, alike in groupby(enumerate(requests), lambda placed: group_key(placed[1])):
            yield from drawer.outcomes(self._drawings(alike, wildcards, emit))

    def _drawings(
        self, alike: Iterable[tuple[int, Request]], wildcards: Wildcards, emit: Listener
    ) -> Iterator[Drawing | Outcome]:
        """Requests of one key have the same input picture, which is read once."""
        repainting, about_input = None, list[str]()
        for place, request in alike:
            report, notify = Report(), _telling_once(emit, place)
            try:
                with report.timing("load"):
                    repainting = repainting or read_repainting(request, self.model.settings.size, about_input.append)
                for text in about_input:
                    notify(text)
                wildcards = wildcards.telling(notify)
                find_lora = partial(self._library.find, "lora")
                check_choices(request, wildcards, find_lora=find_lora, find_embedding=self._reader.find)
                for each in without_wildcards(request.located(self._library), wildcards):
                    yield from self._drawings_of(place, each, repainting, report, notify)
                    report = Report()
            except Cancelled:
                raise
            except (Error, MemoryError) as error:
                yield Outcome(place, as_failure(error), report)

    def _drawings_of(
        self, place: int, request: Request, repainting: Repainting | None, report: Report, notify: Callable[[str], None]
    ) -> Iterator[Drawing]:
        with report.timing("load"), without_collecting():
            settle_with_loras = partial(self._settling(request), notify=notify, repainting=repainting)
        with report.timing("text"):
            settled = settle_with_loras(request)
        with report.timing("compile"), without_collecting():
            job = self._job(settled)
        used = self._used_files(settled)
        for index in range(request.batch_count):
            single = settled.request.single(index)
            yield Drawing(
                place, job, single.seed or 0, single.subseed or 0, Report() if index else report, request=single,
                used=used, chose_schedule=bool(request.scheduler), notify=notify,
                job_for=lambda changed: self._job(settle_with_loras(changed, notify=lambda repeated: None)),
            )  # fmt: skip

    def settle(self, request: Request) -> Request:
        """The request with this model's defaults written out, and a seed drawn if it has none. Wildcards stay."""
        request = request.located(self._library)
        settled = settle(chosen(request, self._wildcards(self._notify)), self.model, self._reader, self._notify).request
        return replace(settled, **templates) if (templates := templates_of(request)) else settled

    def record(self, request: Request, *, hashes: bool = True) -> Record:
        """What the first picture would hold, without drawing it. Waits for the hashes of files that are new."""
        request = chosen(request.located(self._library), self._wildcards(lambda notice_of_the_run: None))
        settled = self._settling(request)(request, notify=lambda notice_of_the_run: None)
        sources = [each.source(hashed=hashes) for each in self._used_files(settled)]
        return Record(settled.request.recorded(), tuple(each.awaited() for each in sources), self._model_options)

    def job(self, request: Request) -> Job:
        request = chosen(request.located(self._library), self._wildcards(self._notify))
        return self._job(self._settling(request)(request, notify=self._notify))

    def plan(self, request: Request) -> Plan:
        """Each layer's method and the memory needed, or MemoryShortage. Loads no weights."""
        job, backend = self.job(request), self.device.backend
        plan: Plan = backend.plan(job.stages_for(group_size(job, backend, request.batch_count, self.batch_size)))
        return plan

    def checker(self) -> Checker:
        return Checker(self.model, self._library, self._wildcards(self._notify), self._notify)

    def _job(self, settled: Settled) -> Job:
        steps = [*steps_for(settled, self._upscalers)]
        return Job(steps, self._graphs, settled.repainting.picture if settled.repainting else None)

    def _settling(self, request: Request) -> Callable[..., Settled]:
        """`settle`, for the model with each pass's LoRAs."""
        models = [self._with_loras(self._loras_of(prompt)) for prompt in request.prompts]
        return partial(settle, model=models[0], reader=self._reader, second_model=models[-1])

    def _loras_of(self, prompt: str) -> tuple[Lora, ...]:
        tags = [(self._library.find("lora", tag.name), tag) for tag in lora_tags(prompt)]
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


def _telling_once(emit: Listener, place: int) -> Callable[[str], None]:
    @cache
    def notify(text: str) -> None:
        emit(NoticeEvent(text, (place,)))

    return notify
