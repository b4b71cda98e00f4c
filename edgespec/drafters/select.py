"""Choosing a drafter by name."""

from collections.abc import Callable
from dataclasses import dataclass

from edgespec.drafters.adaptive import AdaptiveRacer
from edgespec.drafters.base import Drafter
from edgespec.drafters.datastore import Datastore
from edgespec.drafters.draft_model import DraftModel, ModelWithCache
from edgespec.drafters.lookahead import Lookahead
from edgespec.drafters.pia import Pia
from edgespec.drafters.plain import NoDrafter
from edgespec.drafters.pld import PromptLookup
from edgespec.drafters.prior import Prior
from edgespec.drafters.racer import Racer
from edgespec.drafters.rest import Rest
from edgespec.drafters.sam import Sam, SamRecycling
from edgespec.drafters.token_recycling import TokenRecycling
from edgespec.errors import OptionError

DEFAULT_DRAFTER = AdaptiveRacer.name
#: Those that keep something from one request to the next, and so can start warm.
LEARNERS = (AdaptiveRacer.name, Racer.name, TokenRecycling.name, SamRecycling.name, Pia.name)
DATASTORE_READERS = (Rest.name, Sam.name, SamRecycling.name)


@dataclass(frozen=True)
class Resources:
    vocab_size: int
    datastore: Datastore | None = None
    small_model: ModelWithCache | None = None
    #: Only one drafter needs it, so it is read on demand.
    prior: Callable[[], Prior | None] = lambda: None


def _rest(given: Resources) -> Drafter:
    assert given.datastore is not None
    return Rest(given.datastore)


def _draft_model(given: Resources) -> Drafter:
    assert given.small_model is not None
    return DraftModel(given.small_model, given.vocab_size)


DRAFTERS: dict[str, Callable[[Resources], Drafter]] = {
    NoDrafter.name: lambda _: NoDrafter(),
    AdaptiveRacer.name: lambda given: AdaptiveRacer(given.vocab_size, given.prior()),
    Racer.name: lambda given: Racer(given.vocab_size),
    PromptLookup.name: lambda _: PromptLookup(),
    TokenRecycling.name: lambda given: TokenRecycling(given.vocab_size),
    Sam.name: lambda given: Sam(given.datastore),
    SamRecycling.name: lambda given: SamRecycling(given.vocab_size, given.datastore),
    Rest.name: _rest,
    Pia.name: lambda _: Pia(),
    Lookahead.name: lambda _: Lookahead(),
    DraftModel.name: _draft_model,
}


def check_drafter(name: object, *, has_datastore: bool, has_draft_model: bool) -> None:
    if not isinstance(name, str) or name not in DRAFTERS:
        raise OptionError(f"There is no drafter {name!r}; choose from {', '.join(DRAFTERS)}.")
    if name == Rest.name and not has_datastore:
        raise OptionError(
            "The drafter rest needs a corpus; index one with `edgespec datastore`, and pass it as "
            "--datastore."
        )
    if name == DraftModel.name and not has_draft_model:
        raise OptionError("The drafter draft-model needs a model; pass a bundle as --draft-model.")
