"""Checking very many requests before any is run. Each distinct part of them is checked once."""

from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path

from sdcli.models.containers.reader import open_file
from sdcli.models.model import Model
from sdcli.pipeline.settle import settle
from sdcli.prompts.chunks import PromptReader
from sdcli.prompts.library import Library
from sdcli.prompts.syntax import lora_tags
from sdcli.request import SETTINGS, Request

_CHECKED_APART = {"prompt", "negative_prompt", "seed", "batch_count"}


class Checker:
    """It remembers the files that it has seen, so use a new one for each set of requests."""

    def __init__(self, model: Model, loras: Library, reader: PromptReader, notify: Callable[[str], None]) -> None:
        self._model, self._reader, self._notify = model, reader, notify
        self._model_files = [file.path for files in model.files.values() for file in files]
        self._lora_file = cache(lambda name: open_file(loras.find(name)).file.path)
        self._embedding_files = lru_cache(1024)(lambda text: [file.path for file in reader.embeddings_in(text)])
        self._text_graph = cache(model.text_graph)
        self._passed: set[tuple[tuple[str, object], ...]] = set()

    def files(self, request: Request) -> list[Path]:
        """All files that the request's pictures depend on. Raises if it cannot run, but reads no input picture."""
        changed = request.changed()
        pictures = [name for name in changed if SETTINGS[name].names == "picture"]
        settings = {name: value for name, value in changed.items() if not (name in _CHECKED_APART or name in pictures)}
        if (key := tuple(settings.items())) not in self._passed:
            self._check(Request(**settings))
            self._passed.add(key)
        return [
            *self._model_files,
            *(self._lora_file(tag.name) for tag in lora_tags(request.prompt)),
            *self._embedding_files(request.prompt),
            *self._embedding_files(request.negative_prompt),
            *(path for path in (request.named("picture") if pictures else ()) if isinstance(path, Path)),
        ]

    def _check(self, request: Request) -> None:
        settle(request, self._model, self._reader, self._notify)
        if request.clip_skip:
            self._text_graph(1, request.clip_skip)  # raises if the encoder has too few layers
