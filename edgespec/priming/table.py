"""The mean prediction after each context, as the hash table that the drafter reads in place."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgespec.drafters.prior import MOST_PROBES
from edgespec.drafters.transcript import Transcript
from edgespec.native.binding import PRIOR_WORDS

# A key's tokens, and the newest ones that it skips; as in kernels/drafters/chance_model.h.
_KEYS = ((1, 0), (2, 0), (3, 0), (4, 0), (2, 1))
_CONTEXT_LENGTH = 24
# As in the live table: the share of a prediction that goes to its best token alone.
_BONUS_OF_BEST = 0.3
_HOMES_PER_ENTRY = 1.6
_ID_BITS = 24

Keys = NDArray[np.uint64]


def prior_entries(transcripts: Sequence[Transcript]) -> NDArray[np.uint32]:
    """Of the answers alone: what the model predicts within a question misleads."""
    keys, ids, shares = [], [], []
    for own in transcripts:
        rows = np.flatnonzero(np.isfinite(own.predictions.probabilities).all(axis=1))
        rows = rows[rows >= own.prompt_tokens - 1]
        keys.append([_keys(own.tokens, count, skipped)[rows] for count, skipped in _KEYS])
        ids.append(own.predictions.ids[rows])
        shares.append(own.predictions.probabilities[rows] * (1 - _BONUS_OF_BEST))
        shares[-1][:, 0] += _BONUS_OF_BEST
    all_ids, all_shares = np.vstack(ids), np.vstack(shares)
    parts = [
        _means(np.concatenate(of_one), all_ids, all_shares) for of_one in zip(*keys, strict=True)
    ]
    return _placed(np.concatenate([k for k, _ in parts]), np.vstack([e for _, e in parts]))


def _mix(x: Keys) -> Keys:
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _keys(tokens: Sequence[int], count: int, skipped: int) -> Keys:
    """`Context::hash` at every row."""
    reach = count + skipped
    numbers = np.pad(np.array(tokens, np.uint64) + np.uint64(1), (reach, 0))
    keys = np.full(len(tokens), count * _CONTEXT_LENGTH + skipped, np.uint64)
    for back in range(skipped, reach):
        earlier = numbers[reach - back : len(numbers) - back]
        keys = _mix(np.add(_mix(keys), np.uint64(0x9E3779B97F4A7C15) * earlier))
    return keys


def _means(
    keys: Keys, ids: NDArray[np.int32], shares: NDArray[np.float32]
) -> tuple[Keys, NDArray[np.uint32]]:
    """The distinct keys, and an entry for each."""
    distinct, context_of_row, counts = np.unique(keys, return_inverse=True, return_counts=True)
    pairs, pair_of = np.unique(context_of_row[:, None] << _ID_BITS | ids, return_inverse=True)
    contexts = pairs >> _ID_BITS
    means = np.bincount(pair_of.ravel(), shares.ravel()) / counts[contexts]
    # The contexts are in order already, and stay where they are.
    order = np.lexsort((-means, contexts))
    guesses = (pairs[order] % 2**_ID_BITS) << 8 | np.rint(255 * means[order].clip(0, 1)).astype(int)
    words = 1 + np.arange(len(pairs)) - np.searchsorted(contexts, contexts)
    fits = words < PRIOR_WORDS
    entries = np.zeros((len(distinct), PRIOR_WORDS), np.uint32)
    entries[:, 0] = (distinct >> np.uint64(40)).astype(int) << 8 | counts.clip(max=255)
    entries[contexts[fits], words[fits]] = guesses[fits]
    return distinct, entries


def _placed(keys: Keys, entries: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """By linear probing. The rare entry that lands too far from its home is never found."""
    count = int(len(keys) * _HOMES_PER_ENTRY) + 1
    homes = keys.astype(np.uint32).astype(int) % count
    order, ranks = np.argsort(homes, kind="stable"), np.arange(len(keys))
    places = np.maximum.accumulate(homes[order] - ranks) + ranks
    table = np.zeros((count + MOST_PROBES, PRIOR_WORDS), np.uint32)
    fits = places < len(table)
    table[places[fits]] = entries[order[fits]]
    return table
