"""Each baseline on small worked examples, and its data structures against brute force."""

import collections

import numpy as np
import pytest

from edgespec.drafters import sam, token_recycling
from edgespec.drafters.datastore import Datastore
from edgespec.drafters.draft_model import DraftModel, ModelWithCache
from edgespec.drafters.growing import fixed_nodes
from edgespec.drafters.lookahead import Lookahead
from edgespec.drafters.pia import Pia
from edgespec.drafters.pld import PromptLookup
from edgespec.drafters.rest import Rest
from edgespec.drafters.sam import Sam, SamRecycling
from edgespec.drafters.suffix_automaton import SuffixAutomaton
from edgespec.drafters.token_recycling import TokenRecycling
from edgespec.tree import Tree
from tests.support.drafters import paths, predicting


def drafted(drafter, history, budget=64):
    drafter.begin(history)
    return drafter.draft(budget)


def test_pld_takes_the_earliest_occurrence_of_the_longest_ngram():
    early, late, bigram = list(range(10, 20)), list(range(20, 30)), list(range(30, 40))
    history = [2, 3, *bigram, 1, 2, 3, *early, 1, 2, 3, *late, 1, 2, 3]
    assert drafted(PromptLookup(), history).tokens == [3, *early]
    assert drafted(PromptLookup(), history, 4).tokens == [3, 10, 11, 12]
    assert drafted(PromptLookup(), [*history, 9, 3]).tokens == [3, *bigram]


def test_pld_skips_a_short_continuation_and_bytes_that_only_look_alike():
    assert len(drafted(PromptLookup(), [1, 2, 3, 4, 5, 1])) == 1
    assert len(drafted(PromptLookup(), [256, 0, *range(20, 40), 1])) == 1


def test_token_recycling_fills_its_published_tree():
    assert len(fixed_nodes(token_recycling._SHAPE, 1000)) == 80
    assert len(fixed_nodes(sam._RECYCLING_SHAPE, 1000)) == 60
    drafter = TokenRecycling(100)
    assert len(drafted(drafter, [1])) == 1
    drafter.observe(Tree([1, 10, 1], [-1, 0, 0]), predicting([50, 20, 10]))
    drafter.observe_prompt(0, [11], predicting([70]))
    assert paths(drafted(drafter, [1], 5)) == {(10,), (11,), (10, 20)}
    assert paths(drafted(drafter, [1])) >= {(t,) for t in range(10, 18)} | {(10, 21)}
    assert not any(70 in path for path in paths(drafter.draft(64)))


def test_the_automaton_finds_the_longest_earlier_suffix_and_its_first_end():
    random = np.random.default_rng(0)
    for _ in range(60):
        automaton, text = SuffixAutomaton(), b""
        for token in random.integers(1, 4, 50).tolist():
            automaton.append(token)
            text += bytes([token])
            length = max(n for n in range(len(text)) if text[len(text) - n :] in text[:-1])
            assert automaton.matched == length
            assert (
                automaton.first_ends[automaton.state]
                == text.find(text[len(text) - length :]) + length
            )


def test_sam_drafts_four_rows_per_matched_token():
    text = list(range(1, 60))
    assert drafted(Sam(), [*text, 90, 5]).tokens == [5, 6, 7, 8, 9]
    assert drafted(Sam(), [*text, 90, 4, 5]).tokens == list(range(5, 14))
    assert len(drafted(Sam(), [*text, *text[:15]])) == 40
    assert len(drafted(Sam(), [*text, 90])) == 1


def test_sam_grows_a_tree_from_a_longer_match_in_the_corpus():
    corpus = Datastore.of([[1, 2, 3, 4], [1, 2, 3, 5], [1, 2, 6], [1, 2, 3, 4]])
    assert paths(drafted(Sam(corpus), [2, 9, 1, 2], 3)) == {(3,), (3, 4)}
    assert drafted(Sam(corpus), [1, 2, 9, 1, 2], 3).tokens == [2, 9, 1]


def test_sam_recycling_changes_over_at_five_tokens():
    text, drafter = list(range(1, 60)), SamRecycling(200)
    drafter.observe_prompt(0, [5], predicting([100]))
    assert paths(drafted(drafter, [*text, 2, 3, 4, 5])) == {(t,) for t in range(100, 107)}
    assert drafted(drafter, [*text, 1, 2, 3, 4, 5]).tokens == list(range(5, 45))
    from_corpus = SamRecycling(200, Datastore.of([text]))
    assert len(drafted(from_corpus, text[:9])) == 1
    assert drafted(from_corpus, text[:10], 4).tokens == [10, 11, 12, 13]


def test_rest_keeps_the_commonest_continuations_of_the_longest_match():
    corpus = Datastore.of([[7, 1, 2, 9], [1, 2, 3, 4], [1, 2, 3, 5], [1, 2, 3, 4], [1, 2, 70000]])
    assert paths(drafted(Rest(corpus), [8, 1, 2], 3)) == {(3,), (3, 4)}
    assert paths(drafted(Rest(corpus), [8, 1, 2])) == {(3,), (3, 4), (3, 5), (9,), (70000,)}
    assert paths(drafted(Rest(corpus), [7, 1, 2])) == {(9,)}
    assert len(drafted(Rest(corpus), [8, 2])) == 1
    assert len(drafted(Rest(Datastore.of([range(50)])), [1, 2])) == 11


def test_the_suffix_array_counts_as_a_scan_does():
    random = np.random.default_rng(0)
    documents = [random.integers(3, size=n).tolist() for n in (0, 1, 40, 40, 200)] + [[1] * 70] * 2
    corpus = Datastore.of(documents)
    for length in (1, 2, 5, 9):
        counts = collections.Counter(
            tuple(d[i : i + length]) for d in documents for i in range(len(d) - length + 1)
        )
        for pattern in [*counts, (3,) * length]:
            assert corpus.find(pattern).count == counts[pattern]


def test_pia_prefers_the_prompt_and_remembers_only_answers():
    drafter = Pia()
    drafter.begin([1, 2, 50, 60])
    drafter.extend([1, 2, 3, 4] * 2)
    assert paths(drafted(drafter, [9, 1, 2], 3)) == {(3,), (3, 4)}
    assert paths(drafted(drafter, [1, 2, 7, 8, 1, 2], 4)) == {(3,), (7,), (7, 8)}
    assert len(drafted(drafter, [50])) == 1
    assert max(map(len, paths(drafted(drafter, [*range(100, 140), 100])))) == 12


def test_lookahead_finds_ngrams_in_its_grid():
    drafter = Lookahead()
    drafter.begin([5])
    for levels in range(1, 5):
        tree = drafter.draft(64)
        assert len(tree) == 7 * levels
        assert max(map(len, paths(tree))) == 6 + levels - 1
        drafter.observe(tree, predicting([token + 1 for token in tree.tokens]))
        drafter.extend([5])
    tree = drafter.draft(64)
    assert (tree.tokens[:5], tree.parents[:5]) == ([5, 6, 7, 8, 9], [-1, 0, 1, 2, 3])
    assert [len(drafter.draft(budget)) for budget in (64, 8, 3)] == [32, 8, 3]


class Counting:
    """Predicts its last token plus one, and keeps a real cache."""

    context, vocab_size = 30, 100

    def __init__(self):
        self.cache = []

    def append(self, tokens):
        self.cache += tokens

    def prefill(self, tokens, first_logit_row, rule):
        self.rows = list(tokens)

    def check_finite(self, row):
        pass

    def chosen(self, row):
        return None

    def keep(self, path):
        self.cache += self.rows

    def rewind(self, length):
        del self.cache[length:]
        return length

    def snapshot_bytes(self):
        return 0

    def choose(self, row, sampling, position, penalised):
        assert position == len(self.cache) + row + 1
        return self.rows[row] + 1


def test_a_draft_model_drafts_more_after_a_success_and_less_after_a_miss():
    small = Counting()
    drafter = DraftModel(ModelWithCache(small), vocab_size=60)
    assert drafted(drafter, [0, 1]).tokens == [1, 2, 3, 4, 5, 6]
    drafter.extend([2, 3, 4, 5, 6, 7])
    assert len(drafter.draft(64)) == 1 + 7
    drafter.extend([8, 40])
    assert drafter.draft(64).tokens == list(range(40, 47))
    assert small.cache == [*range(9), *range(40, 46)]
    assert drafted(drafter, [57]).tokens == [57, 58, 59]
    assert len(drafted(drafter, [1] * 29)) == 3
    assert len(drafted(drafter, [100, 1])) == 1


@pytest.mark.parametrize("budget", [1, 2, 9])
def test_no_rival_exceeds_its_budget(budget):
    corpus, history = Datastore.of([[1, 2, 3] * 30]), [1, 2, 3] * 9
    for drafter in (PromptLookup(), Sam(corpus), SamRecycling(9), Rest(corpus), Pia(), Lookahead()):
        assert len(drafted(drafter, history, budget)) <= budget
