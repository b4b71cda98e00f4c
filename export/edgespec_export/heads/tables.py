"""A head's embedding, LM head and vocabulary. Its own tensors win, and only copies are dropped."""

from collections.abc import Callable

import numpy as np
import torch

from edgespec.bundle.ops import Embed, Head
from edgespec.bundle.program import TARGET_TABLE
from edgespec.bundle.tensors import Floats, Tensor
from edgespec.errors import ExportError
from edgespec.tree import TOP_K
from edgespec_export.heads.builder import HeadBuilder
from edgespec_export.heads.fit import MOST_PADDING, check_vocabulary
from edgespec_export.parts import Size

EMBEDDING, LM_HEAD = "embed_tokens.weight", "lm_head.weight"

# By a table's bits, how far rounding moves a row, over its length. A copy may be in bfloat16.
_ROUNDING = {4: 0.15, 8: 0.02, 16: 0.004, 32: 0.004}
_ROWS_AT_A_TIME = 2048
# Beside this epsilon a state's own size vanishes, and the gain takes back what the norm divides by.
_NO_NORM_GAIN = 2.0**15


def embed(head: HeadBuilder, hidden: Size) -> tuple[str, float]:
    """The value, and the factor by which it is larger than the checkpoint's embedding."""
    target = head.target
    if "embedding" not in head.found:
        own = full_table(head, EMBEDDING, hidden) if _is_needed(head, EMBEDDING, hidden) else None
        is_copy = own is None or equals(own, target.embedding, table_bits(head, 0))
        head.found["embedding"] = None if is_copy else own
    if (own := head.found["embedding"]) is None:
        return head.add(Embed("embedded", TARGET_TABLE)), target.scales.embedding
    return head.add(Embed("embedded", head.store.matrix(EMBEDDING, [own], "table"))), 1.0


def embedding(head: HeadBuilder, hidden: Size) -> str:
    value, factor = embed(head, hidden)
    return head.scaled(value, hidden.length, 1 / factor)


def lm_head(
    head: HeadBuilder,
    x: str,
    hidden: Size,
    norm: torch.Tensor | None = None,
    epsilon: float = 0.0,
    *,
    factor: float = 1.0,
    name: str = LM_HEAD,
) -> None:
    """`norm` is the gain of the norm that comes first, and `factor` multiplies the logits."""
    if name not in head.found:
        head.found[name] = _own_rows(head, name, hidden)
    if (own := head.found[name]) is None:
        table, factor = TARGET_TABLE, factor / head.target.head_scale
    else:
        table = head.store.matrix(name, [own], "table")
    if norm is None:
        norm, epsilon = torch.full([hidden.length], _NO_NORM_GAIN), _NO_NORM_GAIN**2
    gain = head.store.vector(f"{x}.head_norm", norm.float() * factor)
    head.add(Head(x, table, gain, epsilon))


def vocabulary(head: HeadBuilder, name: str = LM_HEAD) -> Tensor | None:
    ids = _target_ids(head, name)
    return None if ids is None else head.store.vector("vocabulary", _real(head, ids, ids))


def by_logit(
    head: HeadBuilder, name: str, width: Size, lm_head_name: str = LM_HEAD
) -> torch.Tensor:
    """A matrix with a row for each logit, without those of ids that only pad the vocabulary."""
    ids = _target_ids(head, lm_head_name)
    if ids is None:
        return full_table(head, name, width)
    return _real(head, head.checkpoint.take(name, Size(len(ids), "d2t"), width), ids)


def full_table(head: HeadBuilder, name: str, width: Size) -> torch.Tensor:
    """A matrix with a row for each of the target's ids."""
    count = len(head.checkpoint.any_shape(name, 2))
    check_vocabulary(head.checkpoint, head.target, count)
    return head.checkpoint.take(name, Size(count, "vocab_size"), width)[: head.target.vocab_size]


def table_bits(head: HeadBuilder, index: int) -> int:
    op = head.target.graph.operators[index]
    assert isinstance(op, Embed | Head)
    return op.weight.bits


def equals(table: torch.Tensor, read: Callable[[int, int], Floats], bits: int) -> bool:
    """Whether these are the first rows of a bundle's table, up to its rounding."""
    for start in range(0, len(table), _ROWS_AT_A_TIME):
        rows = table[start : start + _ROWS_AT_A_TIME].float().numpy()
        rounded = read(start, start + len(rows))
        if rounded.shape != rows.shape:
            return False
        lengths = np.linalg.norm(rounded, axis=1)
        allowed = _ROUNDING[bits] * np.maximum(lengths, 0.1 * np.median(lengths))
        if not (np.linalg.norm(rows - rounded, axis=1) <= allowed).all():
            return False
    return True


def _is_needed(head: HeadBuilder, name: str, hidden: Size) -> bool:
    """A head of another width cannot borrow."""
    return head.checkpoint.has(name) or hidden.length != head.target.hidden_size


def _own_rows(head: HeadBuilder, name: str, hidden: Size) -> torch.Tensor | None:
    target, ids = head.target, _target_ids(head, name)
    if not _is_needed(head, name, hidden):
        if ids is None:
            return None
        return torch.from_numpy(target.head_weights())[_real(head, ids, ids)]
    rows = by_logit(head, name, hidden, name)
    is_copy = ids is None and equals(rows, target.head_weights, table_bits(head, -1))
    return None if is_copy else rows


def _real(head: HeadBuilder, rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    is_real = ids < head.target.vocab_size
    return rows if is_real.all() else rows[is_real]


def _target_ids(head: HeadBuilder, name: str) -> torch.Tensor | None:
    """For each row of the LM head. None if it has the target's rows, in their order."""
    checkpoint, size = head.checkpoint, head.target.vocab_size
    checkpoint.skip("t2d")
    if checkpoint.has("d2t"):
        offsets = checkpoint.any_shape("d2t", 1)
    else:
        rows = len(checkpoint.any_shape(name, 2)) if checkpoint.has(name) else size
        if rows >= size or rows != checkpoint.settings.get("draft_vocab_size"):
            return None
        offsets = torch.zeros(rows, dtype=torch.int64)
    ids = offsets.long() + torch.arange(len(offsets))
    most = checkpoint.settings.count("vocab_size", size + MOST_PADDING)
    is_map = not offsets.is_floating_point() and len(ids.unique()) == len(ids)
    if not is_map or ids.min() < 0 or ids.max() >= most or (ids < size).sum() < TOP_K:
        raise ExportError(
            f"Tensor d2t of {checkpoint.name} does not hold the offsets from the LM head's rows to "
            f"{TOP_K} or more distinct ids below {most}; download the checkpoint again."
        )
    return None if len(ids) >= size and not offsets.any() else ids
