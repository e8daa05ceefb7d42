"""`sdcli batch`."""

import os
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Exit

from sdcli.commands.common import ON_CPU, describe, open_engine
from sdcli.commands.console import ProgressBar, failure, notice, print_json, status, summary, written
from sdcli.commands.options import Json, LoadOptions, NoMetadata, Overwrite, Preset, RequestOptions, panel, spread
from sdcli.commands.pipes import PIPE, read_piped, refuse_pipe
from sdcli.commands.saved import Saved
from sdcli.errors import RequestError
from sdcli.request import SETTINGS, Request, check_effect, not_overruled, request_from
from sdcli.settings.control import PICTURE_OF
from sdcli.settings.load import LoadSettings
from sdcli.settings.output import OutputSettings

if TYPE_CHECKING:
    from sdcli.batch.tasks import Task

_output, _cluster = panel("Output"), panel("Cluster")
_NAME_HELP = (
    'For jobs that name no file, as in "{id}-{seed}". Fields: any column or setting, line, number, model, date.'
)

_NEED_ANOTHER = {"mask", *PICTURE_OF, *PICTURE_OF.values()}  # setting, which each job may have


@spread
def batch(
    file: Annotated[str, Argument(help="One prompt a line, CSV, TSV or JSON. - is standard input.", metavar="FILE")],
    output: Annotated[Path, _output("The folder for pictures and manifest.", "--output", "-o", metavar="FOLDER")],
    options: RequestOptions,
    loading: LoadOptions,
    format: Annotated[Literal["png", "jpg", "webp"], _output("For jobs that name no file.")] = "png",
    name: Annotated[str | None, _output(_NAME_HELP, metavar="TEMPLATE")] = None,
    overwrite: Overwrite = False,
    no_metadata: NoMetadata = None,
    preset: Preset = None,
    json: Json = False,
    ray: Annotated[str | None, _cluster("Run on this Ray cluster. local starts one here.", metavar="ADDRESS")] = None,
    workers: Annotated[int | None, _cluster("Default: one for each GPU, or two for each machine.", min=1)] = None,
) -> None:
    """Run many jobs on one load of the model.

    Options are the jobs' defaults. Run the same command again to do only what is missing.
    """
    started = perf_counter()
    from sdcli import Report
    from sdcli.batch import local
    from sdcli.batch.folder import OutputFolder, locked
    from sdcli.batch.jobs import read_jobs
    from sdcli.batch.manifest import Manifest
    from sdcli.batch.naming import renamed, template_for
    from sdcli.batch.run import Run
    from sdcli.batch.tasks import check, expand, run_key
    from sdcli.pictures.names import extension_of

    saved = Saved.read(preset)
    defaults, loading = not_overruled(saved.of(Request), options) | options, saved.of(LoadSettings) | loading
    refuse_pipe(output, "-o", "batch")
    for setting in SETTINGS.values():
        if setting.names == "picture":  # resuming must be able to tell whether it has changed
            refuse_pipe(defaults.get(setting.name), setting.flag, "batch")
    defaults = read_piped(defaults, taken_by="the job file" if file == PIPE else None)
    settings = LoadSettings(**loading)
    if ray is not None:
        from sdcli.batch import cluster

        cluster.check_ray(settings.device)
    elif workers is not None:
        raise RequestError("--workers has no effect without --ray.")
    no_metadata = saved.of(OutputSettings).get("no_metadata") if no_metadata is None else no_metadata
    extension, metadata = (name and extension_of(name)) or f".{format}", not no_metadata
    request_from({}, {key: value for key, value in defaults.items() if key not in _NEED_ANOTHER})
    file, output = os.path.expanduser(file), Path(os.path.expanduser(output))  # Windows' shells leave ~ to the program

    report, stdout = Report(), sys.stdout
    images: list[dict[str, Any]] = []

    def announce(task: "Task", path: Path) -> None:
        images.append({"path": str(path), "seed": task.seed, "line": task.line})
        if not json:
            written(path, f"seed {task.seed}", stdout)

    with locked(output), ProgressBar() as bar:
        jobs = read_jobs(
            file, defaults, extension=extension, metadata=metadata, notify=notice, progress=bar, typed=options
        )
        check_effect(options, [job.request for job in jobs])
        template = None if name is None else template_for(name, jobs)
        manifest = Manifest(output, notice)
        with report.timing("load"):  # under Ray, this engine only reads headers and finds files
            engine = open_engine(loading if ray is None else loading | ON_CPU)
            stamps = check(jobs, checker := engine.checker(), extension, bar)
            report.device = engine.device.backend.name  # a missing GPU ends the run here, and does not fail each job
        shared = run_key(engine.model, settings.type, metadata)
        tasks = list(expand(jobs, stamps, run=shared, extension=extension, random_seed=manifest.random_seed))
        run = Run(
            OutputFolder(output, manifest, overwrite=overwrite, metadata=metadata),
            renamed(tasks, template, engine, checker, output, manifest.entries) if template else tasks,
            on_picture=announce,
            on_failure=lambda failed: failure(f"Line {failed.line} failed: {failed.error}"),
            progress=bar,
        )
        if ray is None or not run.pending:
            outcomes = local.generate_all(engine, run.pending, metadata=metadata, progress=bar)
        else:
            outcomes = cluster.generate_all(
                ray, run.pending, settings, workers=workers, metadata=metadata, notify=notice
            )
        with redirect_stdout(sys.stderr), closing(outcomes):  # Ray prints its news of workers
            run.collect(outcomes, report)

    report.timings["total_s"] = perf_counter() - started
    failed = sorted(run.failures)
    if json:
        failures = [vars(run.failures[line]) for line in failed]
        error = {"error": f"{len(failed)} of the jobs failed."} if failed else {}
        print_json({"images": images, "failed": failures, "skipped": run.skipped} | vars(report) | error)
    elif images:
        summary(describe(report))
    listed = f" (line {', '.join(map(str, failed[:20]))})" if failed else ""
    status(f"{len(images)} made, {run.skipped} done before, {len(failed)} failed{listed}.")
    if failed:
        raise Exit(1)
