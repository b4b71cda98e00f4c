import pytest

import edgespec
from tests.support import embeddings


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return embeddings.shared_model(tmp_path_factory)


@pytest.fixture(scope="session")
def embedding_bundle(tmp_path_factory):
    return embeddings.shared_bundle(tmp_path_factory)


@pytest.fixture(scope="session")
def embedder(embedding_bundle):
    with edgespec.load_embedder(embedding_bundle) as opened:
        yield opened
