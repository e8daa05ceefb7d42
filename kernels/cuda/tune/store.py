"""A card's fitted costs on disk."""

import json
from dataclasses import replace

from sdcli.kernels import cache
from sdcli.kernels.cuda.plan.card import Card
from sdcli.kernels.cuda.runtime.structs import sources

KIND = "costs"


def with_kept_costs(card: Card) -> Card:
    kept = cache.recall(KIND, _key(card))
    return replace(card, tuned=type(card.costs)(*json.loads(kept))) if kept else card


def keep_costs(card: Card) -> None:
    """A card that has no costs of its own loses any that were kept."""
    if card.tuned:
        cache.keep(KIND, _key(card), json.dumps(card.tuned).encode())
    else:
        cache.forget(KIND, _key(card))


def _key(card: Card) -> object:
    """The built-in costs stand for the estimates, which never change without them."""
    untuned = replace(card, tuned=None)
    return untuned, untuned.costs, sources()
