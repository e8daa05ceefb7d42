"""A request with wildcards stands for another request for each of its pictures."""

import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from sdcli.errors import RequestError
from sdcli.prompts.syntax import lora_tags
from sdcli.prompts.templates import has_wildcards
from sdcli.prompts.wildcards import Wildcards
from sdcli.request import PROMPTS, Request
from sdcli.settings.prompt import NO_NEGATIVE_LORA
from sdcli.settings.sampling import RANDOM_SEEDS

_Find = Callable[[str], object]


def templates_of(request: Request) -> dict[str, Any]:
    """Its prompts that have wildcards, by their settings' names."""
    return {name: text for name in PROMPTS if (text := getattr(request, name)) and has_wildcards(text)}


def check_choices(request: Request, wildcards: Wildcards, *, find_lora: _Find, find_embedding: _Find) -> None:
    """Raises if any seed would give a missing file, or a tag that is malformed or in the negative prompt."""
    tags = {name: wildcards.tags(text) for name, text in templates_of(request).items()}
    if tags.get("negative_prompt"):
        raise RequestError(NO_NEGATIVE_LORA)
    for name in dict.fromkeys(tag.name for text in tags.values() for tag in lora_tags(text)):
        find_lora(name)
    texts = filter(has_wildcards, (*request.prompts, request.negative_prompt))
    for name in [name for text in texts for name in wildcards.embeddings(text)]:
        find_embedding(name)


def with_seeds(request: Request) -> Request:
    """Draws those that are left open."""
    for name in ("seed", "subseed") if request.subseed_strength else ("seed",):
        if getattr(request, name) is None:
            drawn: dict[str, Any] = {name: secrets.randbelow(RANDOM_SEEDS)}
            request = replace(request, **drawn)
    return request


def chosen(request: Request, wildcards: Wildcards) -> Request:
    """With the choices of its first picture."""
    if not (templates := templates_of(request)):
        return request
    request = with_seeds(request)
    prompts: dict[str, Any] = {name: wildcards.choose(text, request.seed or 0) for name, text in templates.items()}
    return replace(request, **prompts)


def without_wildcards(request: Request, wildcards: Wildcards) -> Iterator[Request]:
    """The request itself if it has none."""
    if not templates_of(request):
        yield request
        return
    request = with_seeds(request)
    for index in range(request.batch_count):
        yield chosen(request.single(index), wildcards)
