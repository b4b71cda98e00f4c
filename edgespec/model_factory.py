"""Drafters, their files and their tree sizers, put together with a target as models."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from edgespec.backends.cache import open_backend
from edgespec.decoding.chance_sizer import ChanceTreeSizer
from edgespec.decoding.loop import Decoder
from edgespec.decoding.row_costs import row_costs
from edgespec.decoding.speculators import Speculator, Speculators
from edgespec.decoding.tree_size import MeasuredTreeSizer, TreeSizer
from edgespec.device.host import process_memory
from edgespec.drafters import stored
from edgespec.drafters.adaptive import AdaptiveRacer
from edgespec.drafters.base import Drafter
from edgespec.drafters.draft_model import DraftModel, ModelWithCache
from edgespec.drafters.select import (
    DATASTORE_READERS,
    DEFAULT_DRAFTER,
    DRAFTERS,
    LEARNERS,
    Resources,
    check_drafter,
)
from edgespec.errors import BundleError, OptionError
from edgespec.model import Model
from edgespec.opening import LoadedModel, open_bundle, open_tokenizer
from edgespec.ranges import check_integer
from edgespec.storage.paths import user_path
from edgespec.tree import MAX_TREE_ROWS

logger = logging.getLogger(__name__)

Location = str | os.PathLike[str]
#: A name, a drafter, or what makes one.
DrafterChoice = str | Drafter | Callable[[], Drafter]


def fixed_tree_size(tree_size: int | str) -> int | None:
    if tree_size == "auto":
        return None
    if isinstance(tree_size, str):
        raise OptionError(
            f"tree_size (--tree-size) is {tree_size!r}; give auto, or 1 to {MAX_TREE_ROWS} rows."
        )
    return check_integer("tree_size", tree_size, 1, MAX_TREE_ROWS)


@dataclass(frozen=True)
class DrafterFiles:
    state: Location | None = None
    datastore: Location | None = None
    draft_model: Location | None = None

    def check(self, drafters: Sequence[DrafterChoice]) -> None:
        """Each drafter must have what it needs, and each file a drafter that reads it."""
        names = [d for d in drafters if not isinstance(d, Drafter) and not callable(d)]
        for name in names:
            check_drafter(
                name, has_datastore=bool(self.datastore), has_draft_model=bool(self.draft_model)
            )
        for flag, given, readers in [
            ("--drafter-state", self.state and len(names) == len(drafters), LEARNERS),
            ("--datastore", self.datastore, DATASTORE_READERS),
            ("--draft-model", self.draft_model, (DraftModel.name,)),
        ]:
            if given and not any(name in readers for name in names):
                raise OptionError(
                    f"{flag} would not be used; leave it out, or choose {' or '.join(readers)} "
                    "as the drafter."
                )


def choose_drafter(asked: DrafterChoice | None, files: DrafterFiles, backend: str) -> DrafterChoice:
    if asked is not None:
        return asked
    # There a drafter can change the text. A file for one is a request for it.
    if backend == "onnxruntime" and not (files.state or files.datastore or files.draft_model):
        return "none"
    return DraftModel.name if files.draft_model else DEFAULT_DRAFTER


class ModelFactory:
    """Makes models with new drafters, all on one target."""

    def __init__(self, target: LoadedModel, files: DrafterFiles) -> None:
        self.target = target
        self._costs: dict[int, float] = {}
        self._closing = contextlib.ExitStack()
        vocab_size = target.manifest.sizes.vocab_size
        self._resident: list[tuple[Sequence[str], int]] = []
        self._transcripts, datastore, small = [], None, None
        fingerprint = target.tokenizer.fingerprint if files.state or files.datastore else ""
        if files.state:
            with self._counted_for(LEARNERS):
                path = user_path(files.state)
                self._transcripts = stored.read_state(path, fingerprint, vocab_size)
        if files.datastore:
            with self._counted_for(DATASTORE_READERS):
                path = user_path(files.datastore)
                datastore = stored.read_datastore(path, fingerprint, vocab_size)
        if files.draft_model:
            with self._counted_for([DraftModel.name]):
                small = self._open_small_model(files.draft_model)
        self._prior = functools.cache(target.read_prior)
        self.resources = Resources(vocab_size, datastore, small, self._prior)

    def close(self) -> None:
        self._closing.close()

    def bytes_unused_by(self, drafter: str) -> int:
        """The memory of the files that only other drafters read."""
        prior = self._prior() if self._prior.cache_info().currsize else None
        files = [*self._resident, ([AdaptiveRacer.name], prior.entries.nbytes if prior else 0)]
        return sum(size for readers, size in files if drafter not in readers)

    @contextlib.contextmanager
    def _counted_for(self, readers: Sequence[str]) -> Iterator[None]:
        before = process_memory()
        yield
        self._resident.append((readers, max(0, process_memory() - before)))

    def row_costs(self) -> dict[int, float]:
        """Measuring empties the KV cache."""
        target = self.target
        self._costs = self._costs or row_costs(target.backend, target.manifest.known_answer.prompt)
        return self._costs

    def model(
        self,
        choice: DrafterChoice,
        rows: int | None,
        *,
        record: bool,
        prefix_bytes: int = 0,
        max_celsius: float | None = None,
    ) -> Model:
        def make(follows_times: bool) -> Speculator:
            drafter = self._drafter(choice)
            return drafter, self._sizer(drafter, rows, follows_times=follows_times)

        def make_another(follows_times: bool) -> Speculator:
            if isinstance(choice, Drafter):
                raise OptionError(
                    "Cactus needs a new drafter for each request, and so does each caller; give "
                    "`load` the drafter's class, or a function that makes one."
                )
            return make(follows_times)

        first, small = make(True), self.resources.small_model
        return Model(
            self.target,
            Decoder(self.target.backend, *first, prefix_bytes),
            # All drafters share the draft model's KV cache, whose reuse shows in the time.
            speculators=Speculators(first, make_another, small.forget if small else lambda: None),
            on_close=self.close,
            max_celsius=max_celsius,
            record=record,
        )

    def _drafter(self, choice: DrafterChoice) -> Drafter:
        if isinstance(choice, str):
            drafter = DRAFTERS[choice](self.resources)
        else:
            drafter = choice if isinstance(choice, Drafter) else choice()
        if not isinstance(drafter, Drafter):
            raise OptionError(f"The drafter is {drafter!r}; give a name, or an edgespec.Drafter.")
        if not isinstance(choice, str) or choice in LEARNERS:
            for transcript in self._transcripts:
                transcript.teach(drafter)
        return drafter

    def _sizer(self, drafter: Drafter, rows: int | None, *, follows_times: bool) -> TreeSizer:
        if rows is not None and rows < drafter.least_rows:
            logger.warning(
                "The drafter %s guesses nothing below %d rows; raise --tree-size.",
                drafter.name,
                drafter.least_rows,
            )
        if rows is not None or drafter.sizing == "whole":
            return TreeSizer(rows or MAX_TREE_ROWS)
        if drafter.sizing == "chances":
            return ChanceTreeSizer(self.row_costs(), follows_times=follows_times)
        costs = {n: cost for n, cost in self.row_costs().items() if n >= drafter.least_rows}
        return MeasuredTreeSizer(costs) if costs else TreeSizer(drafter.least_rows)

    def _open_small_model(self, location: Location) -> ModelWithCache:
        target, bundle = self.target, open_bundle(location)
        if open_tokenizer(bundle).fingerprint != target.tokenizer.fingerprint:
            raise BundleError(
                f"The draft model {location} has another tokenizer than "
                f"{target.manifest.source.model}; choose a smaller model of the same family."
            )
        context = min(target.backend.context, bundle.manifest.sizes.max_context)
        backend = open_backend(target.builder, bundle, context=context)
        self._closing.callback(backend.close)
        return ModelWithCache(backend)
