"""The LoRA tags or embeddings that a prompt's wildcards can give, without trying each of their combinations."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from sdcli.prompts.templates import Choice, Named, Template

_MOST_TRIES = 100_000  # at tags that wildcards put together. Any others are checked when a seed picks them

_Halves = frozenset[str]  # the unfinished tags in which a text can end, as before the choice in <lora:{a|b}>
_Found = tuple[set[str], _Halves]
_OUTSIDE: _Halves = frozenset([""])


class TagFinder:
    def __init__(self, lines: Mapping[str, Sequence[Template]], split: Callable[[str], tuple[list[str], str]]) -> None:
        self._split, self._tries = split, 0
        self._in_file = cache(lambda name, halves: self._in_any(lines[name] or [[f"__{name}__"]], halves))

    def tags(self, template: Template) -> set[str]:
        return self._in_any([template], _OUTSIDE)[0]

    def _in_any(self, options: Sequence[Template], before: _Halves) -> _Found:
        tags, ends = set[str](), set[str]()
        for option in options:
            halves = before
            for item in option:
                whole, halves = self._in_item(item, halves)
                tags |= whole
            ends |= halves
        return tags, frozenset(ends) or before

    def _in_item(self, item: str | Choice | Named, halves: _Halves) -> _Found:
        self._tries += len(halves) - ("" in halves)
        halves = halves if self._tries < _MOST_TRIES else _OUTSIDE
        if isinstance(item, str):
            split = [self._split(half + item) for half in halves]
            return {tag for whole, _ in split for tag in whole}, frozenset(half for _, half in split)
        return self._in_file(item.name, halves) if isinstance(item, Named) else self._in_any(item.options, halves)
