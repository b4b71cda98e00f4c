"""What every exact backend must pass."""

import numpy as np
import pytest

from edgespec.backends.base import KV_BLOCK_TOKENS
from edgespec.tree import Tree
from tests.support.graphs import RandomModel, all_logits, random_tokens, random_tree


def two_layers(folder, bits):
    model = (
        RandomModel(folder, bits, 32 if bits == 8 else 64).add_attention(qk_norm=True).add_mlp(50)
    )
    return model.add_attention(5, 1, 16).finish()


def decode_plainly(backend, tokens):
    rows = []
    for token in tokens:
        rows.append(all_logits(backend, Tree.chain([token]))[0])
        backend.keep([0])
    return np.stack(rows)


def assert_trees_equal_plain_decoding(plain, speculative, seed):
    random = np.random.default_rng(seed)
    history = random_tokens(random, 2 * KV_BLOCK_TOKENS - 40)
    plain.append(history)
    speculative.append(history)
    length, sizes = len(history), [64, 1, 2, 7, 8, 9, 33, 4]
    # Trees lie before, across and behind a KV block, and each builds on a side path of the last.
    while length < 2 * KV_BLOCK_TOKENS + 20:
        sizes.append(sizes.pop(0))
        tree = random_tree(random, sizes[-1])
        logits = all_logits(speculative, tree)
        go_back = plain.bookmark(length)
        for row in random.integers(len(tree), size=2):
            go_back()
            path = tree.path_to(int(row))
            expected = decode_plainly(plain, [tree.tokens[r] for r in path])
            assert logits[path].tobytes() == expected.tobytes()
        speculative.keep(path)
        length += len(path)


def with_token_7_poisoned(folder, bits, poison):
    return poison_token_7(two_layers(folder, bits), poison)


def poison_token_7(model, poison):
    table = model.operators[0].weight
    tensor = table.scales or table.values
    with model.writer.path.open("r+b") as file:
        file.seek(tensor.offset + 7 * tensor.nbytes // table.outputs)
        file.write(np.array(poison, tensor.dtype).tobytes())
    return model


def assert_token_7_spoils_only_its_descendants(backend):
    predictions = backend.verify(Tree([1, 7, 2, 3, 4], [-1, 0, 0, 1, 2]))
    assert np.isnan(predictions.probabilities[:, 0]).tolist() == [False, True, False, True, False]
    healthy = backend.logits(4)
    assert healthy.tobytes() == all_logits(backend, Tree.chain([1, 2, 4]))[2].tobytes()
    # In a chain, and in the slot of a later step, the spoilt values are multiplied by zero.
    assert healthy.tobytes() == all_logits(backend, Tree.chain([1, 2, 4, 7]))[2].tobytes()
    assert healthy.tobytes() == all_logits(backend, Tree.chain([1, 2, 4]))[2].tobytes()


def assert_saved_kv_blocks_come_back_exactly(backend):
    """The last KV block is partly filled, and ends in a side path that has only just been kept."""
    random = np.random.default_rng(0)
    backend.append(random_tokens(random, KV_BLOCK_TOKENS + 20))
    backend.verify(Tree([1, 2, 3, 4], [-1, 0, 0, 2]))
    backend.keep([0, 2, 3])
    saved = np.empty((2, backend.kv_block_bytes()), np.uint8)
    for block in (1, 0):
        backend.save_kv_block(block, saved[block])
    expected = all_logits(backend, Tree.chain([5, 6]))

    backend.rewind(0)
    with pytest.raises(ValueError, match="does not reach"):
        backend.restore_kv_block(KV_BLOCK_TOKENS + 23, saved[1])
    with pytest.raises(ValueError, match="does not reach"):
        backend.save_kv_block(0, saved[0])
    backend.append(random_tokens(random, KV_BLOCK_TOKENS + 10))
    backend.verify(Tree([1, 2, 3], [-1, 0, 0]))
    backend.keep([0, 2])
    backend.restore_kv_block(KV_BLOCK_TOKENS, saved[0])
    backend.restore_kv_block(KV_BLOCK_TOKENS + 23, saved[1])
    assert all_logits(backend, Tree.chain([5, 6])).tobytes() == expected.tobytes()
