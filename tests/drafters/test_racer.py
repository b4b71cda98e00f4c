import subprocess

import numpy as np
import pytest

from edgespec.drafters.racer import Racer
from edgespec.tree import TOP_K, Predictions
from tests.support import targets


def paths(tree):
    return [tuple(tree.tokens[r] for r in tree.path_to(row)) for row in range(len(tree))]


def observe(racer, successors):
    ids = np.int32(list(successors.values())).reshape(-1, TOP_K)
    racer.observe_prompt(0, list(successors), Predictions(ids, np.zeros(ids.shape, np.float32)))


def test_unseen_tokens_propose_nothing():
    racer = Racer(100)
    racer.begin([1, 2, 3])
    assert paths(racer.draft(64)) == [(3,)]


def test_the_logits_tree_is_breadth_first_with_halving_breadths():
    racer = Racer(9000)
    observe(racer, {token: range(8 * token + 1, 8 * token + 9) for token in range(1000)})
    racer.begin([0])
    tree = racer.draft(40)
    children = [tree.parents.count(row) for row in range(21)]
    assert children == [8, 4, 2, 1, 1, 1, 1, 1, 1, 4, 2, 1, 1, 2, 1, 1, 1, 1, 1, 1, 1]
    assert paths(tree)[9:15] == [
        (0, 1, 9),
        (0, 1, 10),
        (0, 1, 11),
        (0, 1, 12),
        (0, 2, 17),
        (0, 2, 18),
    ]


def test_the_last_row_that_held_a_token_wins_even_for_the_highest_id():
    racer = Racer(50)
    observe(racer, {49: range(8)})
    observe(racer, {49: range(10, 18)})
    racer.begin([49])
    assert paths(racer.draft(3)) == [(49,), (49, 10), (49, 11)]


def test_retrieval_takes_the_most_visited_continuations():
    racer = Racer(100, ngram=4)
    racer.begin([1, 2, 3, 4, 90, 1, 2, 3, 4, 91, 1, 2, 3, 5, 92, 1, 2, 6, 7, 93, 1, 2])
    assert paths(racer.draft(3)) == [(2,), (2, 3), (2, 3, 4)]
    everything = {(2,), (2, 3), (2, 3, 4), (2, 3, 5), (2, 6), (2, 6, 7)}
    assert set(paths(racer.draft(64))) == everything


def test_a_match_of_one_token_is_no_border():
    racer = Racer(100, ngram=3)
    racer.begin([1, 2, 3, 4, 5, 1])
    assert len(racer.draft(8)) == 1
    racer.extend([2])
    assert paths(racer.draft(8)) == [(2,), (2, 3)]


def test_a_path_that_both_trees_propose_costs_one_row():
    racer = Racer(100, ngram=3)
    racer.begin([1, 2, 3, 4, 5, 1])
    racer.extend([2])
    observe(racer, {2: [7, 3, 8, 9, 10, 11, 12, 13]})
    assert paths(racer.draft(4)) == [(2,), (2, 3), (2, 7), (2, 8)]


def test_what_was_learned_outlives_a_request_but_its_position_does_not():
    racer = Racer(100, ngram=4)
    racer.begin([1, 2, 3, 4, 5, 6, 7, 8, 1])
    racer.begin([2])
    assert paths(racer.draft(8)) == [(2,)]
    racer.begin([1, 2])
    assert paths(racer.draft(8)) == [(2,), (2, 3), (2, 3, 4)]


@pytest.mark.parametrize("max_nodes", [4, 9, 50])
def test_drafts_are_well_formed_and_retrieve_only_real_text(max_nodes):
    random, racer, text = np.random.default_rng(max_nodes), Racer(4, 4, max_nodes), ""
    longest = 0
    for step in range(3000):
        tokens = random.integers(2 + step // 1500, size=random.integers(1, 5)).tolist()
        if step % 40 == 0:
            racer.begin(tokens)
            text += "|"
        else:
            racer.extend(tokens)
        text += "".join(map(str, tokens))
        budget = int(random.integers(1, 65))
        drafted = paths(racer.draft(budget))
        assert drafted[0] == (tokens[-1],)
        assert len(set(drafted)) == len(drafted) <= budget
        assert all(text[-2] + "".join(map(str, path)) in text for path in drafted)
        longest = max(longest, len(drafted))
    assert longest > 1


def test_ids_outside_the_vocabulary_are_refused():
    with pytest.raises(ValueError, match="outside the vocabulary"):
        Racer(10).begin([10])
    with pytest.raises(ValueError, match="outside the vocabulary"):
        observe(Racer(10), {1: range(3, 11)})


def test_the_trie_against_a_slow_oracle_with_tiny_pools():
    done = subprocess.run(
        [targets.build("host", "trie_properties")], capture_output=True, text=True
    )
    assert done.stdout == "all properties hold\n"
