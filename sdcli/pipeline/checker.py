"""Checking very many requests before any is run. Each distinct part of them is checked once."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

from PIL import Image

from sdcli.library.library import Library
from sdcli.models.containers.reader import open_file
from sdcli.models.model import Model
from sdcli.models.upscaler import load_upscaler
from sdcli.pictures.formats import check_size, limits_size
from sdcli.pipeline.choices import check_choices, chosen, templates_of
from sdcli.pipeline.controls import Controls
from sdcli.pipeline.recipe import steps_for
from sdcli.pipeline.settle import settle
from sdcli.prompts.chunks import PromptReader
from sdcli.prompts.editing import Edited
from sdcli.prompts.syntax import lora_tags, weighted_parts
from sdcli.prompts.wildcards import Wildcards
from sdcli.request import PROMPTS_AND_SEEDS, SETTINGS, Request
from sdcli.settings.control import PICTURE_OF
from sdcli.settings.sampling import SIDES

_BLANK = Image.new("RGB", (1, 1))


class Checker:
    """It remembers the files that it has seen, so use a new one for each set of requests."""

    def __init__(self, model: Model, library: Library, wildcards: Wildcards, notify: Callable[[str], None]) -> None:
        self._model, self._reader, self._notify = model, PromptReader(model, library, remembers=True), notify
        self._library, self._wildcards = library, wildcards
        self._model_files = [file.path for files in model.files.values() for file in files]
        self._lora_file = cache(lambda name: open_file(library.find("lora", name)).file.path)
        self._find_embedding = cache(self._reader.find)
        self._embedding_files = lru_cache(1024)(self._embeddings_in)
        self._upscaler = cache(load_upscaler)
        self._text_graph = cache(model.text_graph)
        self._passed: dict[tuple[tuple[str, object], ...], tuple[Controls, tuple[int, int]]] = {}

    def chosen(self, request: Request) -> Request:
        return chosen(request, self._wildcards)

    def files(self, request: Request, extension: str = ".png") -> list[Path]:
        """All files that the request's pictures depend on. Raises if it cannot run, or be saved in that format.

        An input picture is read only if the result could be too large for the format.
        """
        request = request.located(self._library)
        changed = request.changed()
        pictures = [name for name in changed if SETTINGS[name].names == "picture"]
        settings = {
            name: value for name, value in changed.items() if not (name in PROMPTS_AND_SEEDS or name in pictures)
        }
        if request.init_img:  # its size is not known yet, and a small one passes no limit
            settings = dict.fromkeys(["width", "height"], request.width or request.height or SIDES[0]) | settings
        if (key := tuple(settings.items())) not in self._passed:
            settings |= {picture: _BLANK for network, picture in PICTURE_OF.items() if network in settings}
            self._passed[key] = self._check(Request(**settings))
        controls, size = self._passed[key]
        if limits_size(extension) and (request.upscale_model or request.only_masked):
            check_size(extension, self._check(self.chosen(request))[1] if request.init_img else size)
        templates = templates_of(request)
        lists = [path for text in templates.values() for path in self._wildcards.files(text)]
        if templates:
            check_choices(request, self._wildcards, find_lora=self._lora_file, find_embedding=self._find_embedding)
            # One choice stands for all, and has to be the same in every run.
            request = self.chosen(replace(request, seed=0) if request.seed is None else request)
        parts = [part for prompt in request.prompts for part in weighted_parts(prompt)]
        return [
            *self._model_files,
            *(file.path for _, addon in controls.addons() for file in addon.files),
            *lists,
            *(self._lora_file(tag.name) for prompt in request.prompts for tag in lora_tags(prompt)),
            *(path for part in parts for path in self._embedding_files(part.text)),
            *self._embedding_files(request.negative_prompt),
            *(path for path in (request.named("picture") if pictures else ()) if isinstance(path, Path)),
            *(file.path for source in request.upscalers.values() for file in self._upscaler(source).files),
        ]

    def _embeddings_in(self, text: str) -> list[Path]:
        return [file.path for file in self._reader.embeddings_in(Edited(text).all_branches())]

    def _check(self, request: Request) -> tuple[Controls, tuple[int, int]]:
        """Also gives the result's size."""
        settled = settle(request, self._model, self._reader, self._notify)
        if request.upscalers:
            list(steps_for(settled, self._upscaler))  # raises if a result is too large
        if request.clip_skip:
            self._text_graph(1, request.clip_skip)  # raises if the encoder has too few layers
        scale = self._upscaler(request.upscale_model).scale if request.upscale_model else 1
        return settled.first.controls, (scale * settled.size[0], scale * settled.size[1])
