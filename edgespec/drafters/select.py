"""Choosing a drafter by name."""

from dataclasses import dataclass

from edgespec.drafters.adaptive import AdaptiveRacer
from edgespec.drafters.base import Drafter
from edgespec.drafters.cats import Cats, CatsTree
from edgespec.drafters.datastore import Datastore
from edgespec.drafters.dflash import DFlash
from edgespec.drafters.draft_model import DraftModel, ModelWithCache
from edgespec.drafters.eagle import Eagle, Eagle2, Eagle3, Mtp
from edgespec.drafters.guesser import Guesser
from edgespec.drafters.kangaroo import Kangaroo
from edgespec.drafters.lookahead import Lookahead
from edgespec.drafters.medusa import Medusa
from edgespec.drafters.merged import MergedRacer
from edgespec.drafters.pia import Pia
from edgespec.drafters.plain import NoDrafter
from edgespec.drafters.pld import PromptLookup
from edgespec.drafters.prior import Prior
from edgespec.drafters.racer import Racer
from edgespec.drafters.rest import Rest
from edgespec.drafters.sam import Sam, SamEagle, SamRecycling
from edgespec.drafters.token_recycling import TokenRecycling
from edgespec.errors import OptionError

DEFAULT_DRAFTER = AdaptiveRacer.name
DRAFTERS: dict[str, type[Drafter]] = {
    kind.name: kind
    for kind in (
        *(NoDrafter, AdaptiveRacer, Racer, PromptLookup, TokenRecycling, Sam, SamRecycling),
        *(Rest, Pia, Lookahead, DraftModel),
        *(MergedRacer, Eagle3, Eagle2, Eagle, SamEagle, DFlash, Medusa, Kangaroo, Cats, CatsTree),
        Mtp,
    )
}


@dataclass(frozen=True)
class Resources:
    """What a drafter's `reads` can name."""

    vocab_size: int
    datastore: Datastore | None = None
    draft_model: ModelWithCache | None = None
    prior: Prior | None = None
    draft_head: Guesser | None = None


def drafter_class(name: object) -> type[Drafter]:
    if not isinstance(name, str) or name not in DRAFTERS:
        raise OptionError(f"There is no drafter {name!r}; choose from {', '.join(DRAFTERS)}.")
    return DRAFTERS[name]


def make_drafter(name: str, resources: Resources) -> Drafter:
    kind = DRAFTERS[name]
    return kind(**{resource: getattr(resources, resource) for resource in kind.reads})


def drafters_for(method: str) -> list[str]:
    """Those that can use a draft head of that method."""
    readers = (DRAFTERS[name] for name in readers_of("draft_head"))
    return [kind.name for kind in readers if method in (kind.head_methods or (method,))]


def readers_of(file: str) -> list[str]:
    """The drafters that read one of the `Resources`, or the `drafter_state`."""
    return [
        name
        for name, kind in DRAFTERS.items()
        if (kind.learns if file == "drafter_state" else file in kind.reads)
    ]
