"""The embedding of DFlash's mask token, which is often a row that only pads the vocabulary."""

import torch

from edgespec.errors import ExportError
from edgespec_export.config import parse_config
from edgespec_export.finding import find_model
from edgespec_export.heads.builder import HeadBuilder
from edgespec_export.heads.tables import EMBEDDING, equals, table_bits
from edgespec_export.refusals import refusal

_COMPARED_ROWS = 256


def mask_row(head: HeadBuilder) -> torch.Tensor:
    """In the units of the checkpoint's embedding."""
    checkpoint, target = head.checkpoint, head.target
    token = checkpoint.settings.get("mask_token_id")
    if type(token) is not int or token < 0:
        raise refusal("mask_token_id", token, "it must be a token's id")
    if checkpoint.has(EMBEDDING):
        table = checkpoint.any_shape(EMBEDDING, 2)
    elif token < target.vocab_size:
        return torch.from_numpy(target.embedding(token, token + 1)[0])
    else:
        table = _original_table(head, token)
    if token >= len(table):
        raise refusal("mask_token_id", token, f"the embedding has only {len(table)} rows")
    return table[token].float().clone()


def _original_table(head: HeadBuilder, token: int) -> torch.Tensor:
    source, target = head.target.bundle.manifest.source, head.target
    need = f"The mask token of {head.checkpoint.name} ({token}) is not in the bundle's vocabulary"
    remedy = f"give the checkpoint of {target.name} as --original"
    # Of a folder, a bundle records only the name.
    if head.original is None and source.revision is None:
        raise ExportError(f"{need}; {remedy}.")
    name, revision = (head.original, None) if head.original else (source.model, source.revision)
    try:
        model = find_model(name, revision)
        family, config = parse_config(model.fields)
        weights = model.open_weights(config)
    except ExportError as error:
        cause = str(error).partition("; ")[0]
        raise ExportError(f"{need}, and its row cannot be read ({cause}); {remedy}.") from error
    # A checkpoint may store either of a tied pair.
    for table in filter(weights.shapes.get, (family.prefix + EMBEDDING, "lm_head.weight")):
        rows: torch.Tensor = weights.floats(table)
        first = rows[: min(_COMPARED_ROWS, target.vocab_size)]
        if equals(first, target.embedding, table_bits(head, 0)):
            return rows
    raise ExportError(f"{need}, and {name} has another embedding than the bundle; {remedy}.")
