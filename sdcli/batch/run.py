"""One run of a batch: what is left to do, and what became of it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from sdcli.batch.folder import OutputFolder
from sdcli.batch.local import Generated
from sdcli.batch.tasks import Failure, Task
from sdcli.errors import FileError
from sdcli.files import NameTaken
from sdcli.kernels.backend import Progress
from sdcli.pictures.saving import Writer
from sdcli.pipeline.report import Report


class Run:
    def __init__(
        self,
        folder: OutputFolder,
        tasks: Sequence[Task],
        *,
        on_picture: Callable[[Task, Path], None],
        on_failure: Callable[[Failure], None],
        progress: Progress,
    ) -> None:
        self._folder, self._on_picture, self._on_failure = folder, on_picture, on_failure
        self._progress = progress
        self.failures: dict[int, Failure] = {}  # the first of each line
        self.pending: list[Task] = []

        missing = folder.resume(tasks, progress)
        self.skipped = len(tasks) - len(missing)
        for task in missing:
            try:
                folder.check(task)
                self.pending.append(task)
            except FileError as error:
                self._fail(Failure(task.line, str(error)))

    def collect(self, outcomes: Iterable[Generated | Failure], report: Report) -> None:
        """Stores pictures on other threads while `outcomes` makes the next. A full disk ends the run."""
        with Writer() as writer:
            for done, outcome in enumerate(outcomes, 1):
                if isinstance(outcome, Failure):
                    self._fail(outcome)
                else:
                    report.add(outcome.report)
                    writer.submit(outcome.encode, partial(self._store, outcome), outcome.pixels)
                self._progress("pictures", done, len(self.pending))

    def _store(self, generated: Generated, data: bytes) -> None:
        timings = generated.report.timings
        seconds = timings["total_s"] - timings["load_s"] - timings["compile_s"]
        try:
            self._on_picture(generated.task, self._folder.store(generated.task, data, seconds))
        except NameTaken as error:
            self._fail(Failure(generated.task.line, str(error)))

    def _fail(self, failure: Failure) -> None:
        if self.failures.setdefault(failure.line, failure) is failure:
            self._on_failure(failure)
