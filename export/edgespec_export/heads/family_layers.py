"""Layers of a model's own family within a head. The family's blocks write them."""

from dataclasses import replace
from typing import Any

import torch

from edgespec.bundle.tensors import Matrix, Tensor
from edgespec_export.blueprint import MatrixRecipe, VectorRecipe
from edgespec_export.builder import Builder
from edgespec_export.float_weights import FloatWeights
from edgespec_export.heads.builder import HeadBuilder
from edgespec_export.parts import Part
from edgespec_export.refusals import Spelling
from edgespec_export.sources.floats import FloatSource


def family_builder(head: HeadBuilder, config: Any, prefix: str) -> Builder:
    model = Builder(config, head.target.vocab_size, _source(head), prefix, Spelling({}))
    # A head runs at any of its target's positions.
    model.extend_context(head.target.bundle.manifest.sizes.max_context)
    return model


def add_layers(head: HeadBuilder, model: Builder) -> None:
    """Moves what the blocks have written into the head's program and its store."""
    blueprint, weights = model.blueprint, FloatWeights(_source(head))
    tensors = {part.name: head.checkpoint.take(part.name, *part.sizes) for part in blueprint.parts}

    def rows(recipe: MatrixRecipe, part: Part) -> torch.Tensor:
        """Most stay in their file until they are written."""
        if part.scale == 1 and part.function is None:
            return part.take(tensors[part.name])
        return weights.matrix(replace(recipe, parts=(part,)))

    stored: dict[str, Matrix | Tensor] = {}
    for name, recipe in blueprint.recipes.items():
        if isinstance(recipe, MatrixRecipe):
            parts = [rows(recipe, part) for part in recipe.parts]
            stored[name] = head.store.matrix(name, parts, recipe.role)
        elif isinstance(recipe, VectorRecipe):
            stored[name] = head.store.vector(name, weights.vector(recipe))
        else:
            stored[name] = head.store.vector(name, torch.from_numpy(recipe))
    for op in blueprint.graph(stored, head.store.weights).operators:
        head.add(op)


def _source(head: HeadBuilder) -> FloatSource:
    tensors = head.checkpoint.tensors
    return FloatSource({name: each for name, each in tensors.items() if each.is_floating_point()})
