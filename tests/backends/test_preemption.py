"""A step that another thread breaks off, wherever it has got to, leaves no trace."""

import contextlib
import threading
import time
from ctypes import c_int32

import numpy as np
import pytest

from edgespec.native import binding
from edgespec.tree import Tree
from tests.support import hybrids
from tests.support.graphs import all_logits, random_tokens, random_tree

BEST = binding.supported_isas()[0]


@pytest.mark.parametrize("name", hybrids.MODELS)
def test_later_steps_have_the_same_bits(name, tmp_path):
    model, random = hybrids.MODELS[name](tmp_path, 8), np.random.default_rng(0)
    undisturbed, backend = model.backend(BEST), model.backend(BEST)
    for _ in range(40):
        tree = random_tree(random, 64)
        start = time.perf_counter()
        expected = all_logits(undisturbed, tree)
        delay_s, flag = random.uniform(0, time.perf_counter() - start), c_int32()
        setter = threading.Timer(delay_s, setattr, (flag, "value", 1))
        setter.start()
        with backend.preemptible(flag), contextlib.suppress(binding.PreemptedError):
            backend.verify(tree) if random.integers(4) else backend.prefill(tree.tokens, 0)
        setter.join()
        assert all_logits(backend, tree).tobytes() == expected.tobytes()
        for each in (undisturbed, backend):
            each.keep(tree.path_to(5))


def test_it_has_no_rows_to_keep_and_the_flag_counts_only_within(tmp_path):
    backend = hybrids.like_gemma(tmp_path, 8).backend(BEST)
    backend.append(random_tokens(np.random.default_rng(0), 5))
    backend.verify(Tree.chain([1]))
    with backend.preemptible(c_int32(1)), pytest.raises(binding.PreemptedError):
        backend.verify(Tree.chain([2]))
    with pytest.raises(ValueError, match="not one of the last step"):
        backend.keep([0])
    backend.verify(Tree.chain([2]))
    backend.keep([0])
