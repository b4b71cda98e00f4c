"""Drafters, their files and their tree sizers, put together with a target as models."""

import contextlib
import logging
from collections.abc import Iterator

from edgespec.backends.builder import Sharing
from edgespec.backends.cache import open_backend
from edgespec.bundle.embedding_bundle import EmbeddingBundle
from edgespec.bundle.graph import NO_TAPS
from edgespec.decoding.chance_sizer import ChanceTreeSizer
from edgespec.decoding.image_feed import ImageFeed
from edgespec.decoding.loop import Decoder
from edgespec.decoding.row_costs import row_costs
from edgespec.decoding.speculators import Speculator, Speculators
from edgespec.decoding.tree_size import MeasuredTreeSizer, TreeSizer
from edgespec.device.host import process_memory
from edgespec.drafters import stored
from edgespec.drafters.base import Drafter
from edgespec.drafters.draft_model import ModelWithCache
from edgespec.drafters.select import Resources, make_drafter, readers_of
from edgespec.embeddings.embedder import Embedder, open_embedder
from edgespec.errors import BundleError, OptionError
from edgespec.load_options import DrafterChoice, LoadOptions, Location
from edgespec.model import Model
from edgespec.opening import LoadedModel, open_bundle, open_folder, open_tokenizer
from edgespec.storage.paths import user_path
from edgespec.tree import MAX_TREE_ROWS

logger = logging.getLogger(__name__)


class ModelFactory:
    """Makes models with new drafters, all on one target, which it closes."""

    def __init__(self, target: LoadedModel, options: LoadOptions) -> None:
        self.target, self._options = target, options
        self._costs: dict[int, float] = {}
        self._closing = contextlib.ExitStack()
        self._closing.callback(target.backend.close)
        self._images: ImageFeed | None = None
        self._resident_bytes: dict[str, int] = {}
        state, corpus, small = options.drafter_state, options.datastore, options.draft_model
        vocab_size = target.manifest.sizes.vocab_size
        fingerprint = target.tokenizer.fingerprint if state or corpus else ""
        with self._counted_as("drafter_state"):
            self._transcripts = (
                stored.read_state(user_path(state), fingerprint, vocab_size) if state else []
            )
        with self._counted_as("datastore"):
            datastore = (
                stored.read_datastore(user_path(corpus), fingerprint, vocab_size)
                if corpus
                else None
            )
        with self._counted_as("prior"):
            prior = target.read_prior() if options.has_reader_of("prior") else None
        with contextlib.ExitStack() as programs:
            with self._counted_as("draft_model"):
                draft_model = self._open_draft_model(small, programs) if small else None
            with self._counted_as("draft_head"):
                self._head = target.open_head(programs) if target.open_head else None
            self._embedder = self._open_embedder(programs)
            self._closing.push(programs.pop_all())
        self.resources = Resources(vocab_size, datastore, draft_model, prior, self._head)
        if not target.backend.exact and any(d != "none" for d in options.all_drafters):
            logger.warning(
                "%s does not promise bit-identical rows, so where two tokens nearly tie, "
                "speculation may choose another than plain decoding.",
                target.backend.name,
            )

    def close(self) -> None:
        self._closing.close()

    def open_images(self) -> None:
        """The models that it makes from now on take images, if the bundle does."""
        if self.target.open_images:
            self._images = ImageFeed(self.target.backend, self.target.open_images(self._closing))

    def bytes_unused_by(self, drafter: str) -> int:
        """The memory of the files that only other drafters read."""
        files = self._resident_bytes.items()
        return sum(size for file, size in files if drafter not in readers_of(file))

    @contextlib.contextmanager
    def _counted_as(self, file: str) -> Iterator[None]:
        before = process_memory()
        yield
        self._resident_bytes[file] = max(0, process_memory() - before)

    def row_costs(self) -> dict[int, float]:
        """Measuring empties the KV cache."""
        target = self.target
        self._costs = self._costs or row_costs(target.backend, target.manifest.known_answer.prompt)
        return self._costs

    def model(self, choice: DrafterChoice, rows: int | None, prefix_bytes: int = 0) -> Model:
        """`choice` is one of the options' drafters. Without `rows`, trees are sized as they go."""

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

        first, small = make(True), self.resources.draft_model
        head = self._head if "draft_head" in first[0].reads else None
        return Model(
            self.target,
            Decoder(self.target.backend, *first, prefix_bytes, head, self._images),
            # All drafters share the draft model's KV cache, whose reuse shows in the time.
            speculators=Speculators(first, make_another, small.forget if small else lambda: None),
            embedder=self._embedder,
            on_close=self.close,
            max_celsius=self._options.max_celsius,
            record=self._options.record,
        )

    def _drafter(self, choice: DrafterChoice) -> Drafter:
        if isinstance(choice, str):
            drafter = make_drafter(choice, self.resources)
        else:
            drafter = choice if isinstance(choice, Drafter) else choice()
        if not isinstance(drafter, Drafter):
            raise OptionError(f"The drafter is {drafter!r}; give a name, or an edgespec.Drafter.")
        if drafter.learns:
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

    def _open_embedder(self, closing: contextlib.ExitStack) -> Embedder | None:
        options = self._options
        if not options.embedding_bundle:
            return None
        bundle = open_folder(EmbeddingBundle, options.embedding_bundle, options.cache)
        embedder = open_embedder(self.target.builder, bundle, rebuild=options.rebuild)
        return closing.enter_context(embedder)

    def _open_draft_model(
        self, location: Location, closing: contextlib.ExitStack
    ) -> ModelWithCache:
        target, bundle = self.target, open_bundle(location, self._options.cache)
        if open_tokenizer(bundle).fingerprint != target.tokenizer.fingerprint:
            raise BundleError(
                f"The draft model {location} has another tokenizer than "
                f"{target.manifest.source.model}; choose a smaller model of the same family."
            )
        context = min(target.backend.context, bundle.manifest.sizes.max_context)
        builder = target.builder.with_taps(NO_TAPS).with_sharing(Sharing(target.backend))
        backend = open_backend(builder, bundle, context=context)
        closing.callback(backend.close)
        return ModelWithCache(backend)
