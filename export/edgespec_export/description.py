"""What a model's small files say of it. No weights are downloaded for this."""

from dataclasses import dataclass
from typing import Any

from edgespec.bundle.manifest import Sizes, Source
from edgespec.bundle.outline import Outline
from edgespec.tree import TOP_K
from edgespec_export.allocation import allocate_blindly, check_improvable
from edgespec_export.blocks.rope import use_long_table
from edgespec_export.blueprint import Blueprint
from edgespec_export.config import parse_config
from edgespec_export.copying import expected_schemes, main_format
from edgespec_export.family import Family
from edgespec_export.finding import find_model
from edgespec_export.original import quiet_transformers
from edgespec_export.refusals import refusal
from edgespec_export.source import ModelSource
from edgespec_export.tokenizer import SourceTokenizer, with_bos
from edgespec_export.vision.decoder import add_image_inputs
from edgespec_export.vision.export import find_tower, outline_encoder


@dataclass(frozen=True)
class Description:
    source: ModelSource
    family: Family
    config: Any
    tokenizer: SourceTokenizer
    vocab_size: int

    @property
    def origin(self) -> Source:
        return Source(self.source.name, self.source.revision, self.family.name)

    def sizes(self, blueprint: Blueprint) -> Sizes:
        return Sizes(
            parameters=blueprint.parameters,
            vocab_size=self.vocab_size,
            hidden_size=self.config.hidden_size,
            layers=self.config.num_hidden_layers,
            max_context=blueprint.max_context,
        )


def describe(
    model: str, revision: str | None, adapter: str | None, long_context: bool
) -> Description:
    source = find_model(model, revision, adapter)
    with source.in_own_words():
        family, config = parse_config(source.fields)
        # The blocks refuse what they lack.
        family.blueprint(config, config.vocab_size)
    if long_context:
        use_long_table(config)
    tokenizer = source.tokenizer(config)
    if family.needs_bos:
        tokenizer = with_bos(tokenizer)
    # Rows that only pad the vocabulary are left out, so that they can never be chosen.
    vocab_size = min(config.vocab_size, tokenizer.size)
    if vocab_size < TOP_K:
        raise refusal("vocab_size", vocab_size, f"at least {TOP_K} tokens are needed")
    return Description(source, family, config, tokenizer, vocab_size)


@quiet_transformers()
def outline_bundle(
    model: str,
    weights: str | None = None,
    *,
    bits: float | None = None,
    revision: str | None = None,
    adapter: str | None = None,
    long_context: bool = False,
    text_only: bool = False,
) -> Outline:
    """The shapes that `export_bundle` would write."""
    known = describe(model, revision, adapter, long_context)
    if known.source.unties_tables:
        known.config.tie_word_embeddings = False
    blueprint = known.family.blueprint(known.config, known.vocab_size)
    tokenizer = known.tokenizer.original
    tower = None if text_only else find_tower(known.source, tokenizer, known.vocab_size)
    if tower:
        add_image_inputs(blueprint, tower)
    schemes = expected_schemes(blueprint, known.source, weights)
    if bits is not None and weights == "int4":
        check_improvable(model, expected_schemes(blueprint, known.source, None))
        schemes |= allocate_blindly(blueprint, bits)
    weights = weights or main_format(blueprint, schemes)
    graph = blueprint.graph(blueprint.outline(schemes), weights)
    vision = (tower.vision, outline_encoder(tower, weights)) if tower else None
    return Outline(known.origin, weights, known.sizes(blueprint), graph, vision)
