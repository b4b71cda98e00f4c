"""What a model family must say about itself. docs/extending.md has an example."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from edgespec_export.blueprint import Blueprint
from edgespec_export.builder import Builder
from edgespec_export.lazy_model import Loader, load_with_transformers
from edgespec_export.refusals import Spelling
from edgespec_export.sources.base import WeightSource
from edgespec_export.sources.folding import FOLDS

Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Family:
    #: The config's `model_type`.
    name: str
    build: Callable[[Builder], None]
    #: Fields of the config that it implements, and that other families refuse or do not know.
    fields: Collection[str] = ()
    #: Fields that it does not implement, with the value at which each changes nothing.
    neutral: Fields = field(default_factory=dict)
    #: The `model_type`s of multimodal checkpoints that have it as their `text_config`.
    wrappers: Collection[str] = ()
    #: Where an imported matrix's input scales may go. `FoldedSource` says what each requires.
    folds: Collection[str] = FOLDS
    #: Whether a text without BOS gives nonsense, whatever its tokenizer says.
    needs_bos: bool = False
    #: Of its tensors' names, but for the head's.
    prefix: str = "model."
    load_original: Loader = load_with_transformers

    # The rest is for a family that transformers does not know.

    #: Whether a config.json is this family's, whatever its `model_type`.
    recognises: Callable[[Fields], bool] = lambda _: False
    #: From config.json to the fields of a config that transformers knows, and further attributes.
    translate: Callable[[Fields], tuple[Fields, Fields]] = lambda fields: (fields, {})
    #: For transformers' name of a field, the checkpoint's own.
    spellings: Mapping[str, str] = field(default_factory=dict)

    def blueprint(
        self, config: Any, vocab_size: int, source: WeightSource | None = None
    ) -> Blueprint:
        builder = Builder(config, vocab_size, source, self.prefix, Spelling(self.spellings))
        self.build(builder)
        return builder.blueprint
