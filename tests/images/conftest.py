import functools

import pytest

import edgespec
from edgespec_export import export_bundle
from tests.support import sharing, vision


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """From a family's name to its model in transformers, and its bundle."""
    folder = sharing.run_folder(tmp_path_factory)

    @functools.cache
    def original(family):
        model = vision.FAMILIES[family]()
        return model, sharing.made_once(folder / f"vision-{family}", model.save)

    def made(family="idefics3", weights="fp32"):
        model, checkpoint = original(family)
        export = functools.partial(export_bundle, str(checkpoint), weights=weights)
        return model, sharing.made_once(folder / f"vision-{family}-{weights}", export)

    made.checkpoint = lambda family="idefics3": original(family)[1]
    return made


@pytest.fixture(scope="session")
def seeing_bundle(tiny):
    return tiny("idefics3", "int8")[1]


@pytest.fixture
def model(seeing_bundle):
    with edgespec.load(seeing_bundle, prefix_cache_mb=4, record=False) as opened:
        yield opened
