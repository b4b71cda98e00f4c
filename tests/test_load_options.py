import inspect

import pytest

import edgespec
from edgespec.drafters.select import DRAFTERS, readers_of
from edgespec.load_options import LoadOptions
from edgespec.loading import load_with


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"backend": "gpu"}, "no backend 'gpu'"),
        ({"threads": 0}, "--threads"),
        ({"context": 1}, "--context"),
        ({"tree_size": "big"}, "--tree-size"),
        ({"prefix_cache_mb": -1}, "--prefix-cache-mb"),
        ({"max_celsius": 500}, "--max-celsius"),
        ({"dense_experts": "yes"}, "True or False"),
        ({"drafter": 5}, "no drafter 5"),
        ({"drafter": "rest"}, "needs a corpus"),
        ({"other_drafters": ("draft-model",)}, "needs a model"),
        ({"drafter": "pld", "drafter_state": "a"}, "--drafter-state would not be used"),
        ({"drafter": object, "datastore": "a"}, "--datastore would not be used"),
    ],
)
def test_a_mistake_is_found_without_a_model(given, words):
    with pytest.raises(edgespec.OptionError, match=words):
        LoadOptions(**given)


def test_load_has_the_same_defaults():
    _, *keywords = inspect.signature(edgespec.load).parameters.values()
    assert LoadOptions(**{keyword.name: keyword.default for keyword in keywords}) == LoadOptions()


def test_what_each_drafter_says_of_itself():
    learners = [
        "racer-adaptive",
        "racer",
        "token-recycling",
        "sam-recycling",
        "pia",
        "racer-merged",
    ]
    assert readers_of("drafter_state") == learners
    for kind in DRAFTERS.values():
        assert set(kind.needs) <= set(kind.reads) <= inspect.signature(kind).parameters.keys()


def test_all_that_is_cached_goes_to_the_options_folder(checkpoint, bundle, fresh_home):
    options = LoadOptions(draft_model=bundle, cache=fresh_home / "other", record=False)
    load_with(checkpoint, options).close()
    assert [path.name for path in fresh_home.iterdir()] == ["other"]
    assert {path.name for path in options.cache.iterdir()} >= {"builds", "bundles"}
