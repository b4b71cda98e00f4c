"""Published models against the real sentence-transformers, and the real LangChain as a client."""

import json
import runpy
import subprocess
import sys

import numpy as np
import pytest

import edgespec
from edgespec_export import export_embedding_bundle
from tests.server.test_clients import frameworks  # noqa: F401
from tests.support import embeddings, sharing, versions
from tests.support.embeddings import TEXTS, WIDTH, cosines
from tests.support.server import Server
from tests.support.targets import REPOSITORY

pytestmark = pytest.mark.exhaustive

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
# Without what the locked environment has already.
PACKAGES = ["sentence-transformers==6.3.0", "scikit-learn==1.9.1", "joblib==1.6.0"]
PACKAGES += ["threadpoolctl==3.8.0", "narwhals==2.31.0", "cloudpickle==3.1.3"]


@pytest.fixture(scope="module")
def library():
    def install(folder):
        partial = folder.with_suffix(".partial")
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--no-deps"]
        subprocess.run([*pip, "--upgrade", "--target", partial, *PACKAGES], check=True)
        partial.rename(folder)

    return sharing.made_once(REPOSITORY / "build" / "sentence-transformers", install)


def theirs(packages, peer, where, texts):
    arguments = peer, where, json.dumps(texts)
    return np.array(versions.run_module("tests.support.embedding_peers", packages, [], *arguments))


def default_bundle(model, tmp_path_factory):
    return embeddings.shared_bundle(tmp_path_factory, model, model.rpartition("/")[2], None)


@pytest.mark.parametrize("model", [MINILM, E5])
def test_a_published_model_with_the_default_weights(library, model, tmp_path_factory):
    prompts = (REPOSITORY / "benchmarks/prompts.txt").read_text().splitlines()
    texts = [
        *TEXTS,
        *prompts,
        "query: title [SEP] x = f(3.14);",
        "  Wo ist\nder Zug? ",
        "no " * 900,
    ]
    ours = edgespec.load_embedder(default_bundle(model, tmp_path_factory))
    found = cosines(ours.embed(texts, truncate=True), theirs(library, "library", model, texts))
    assert found.min() >= 0.999


def test_every_module_of_a_tiny_model(library, tmp_path):
    modes = ["lasttoken", "weightedmean", "mean_sqrt_len_tokens", "mean", "max", "cls"]
    settings = {"prompts": {"a": "IS "}, "default_prompt_name": "a"}
    pooling, texts = {"pooling_mode": modes}, [*TEXTS, "long " * 30]
    folder = embeddings.save_model(tmp_path / "model", "bert", pooling, 6 * WIDTH, **settings)
    export_embedding_bundle(str(folder), tmp_path / "bundle", "fp32")
    ours = edgespec.load_embedder(tmp_path / "bundle").embed(texts, truncate=True)
    np.testing.assert_allclose(ours, theirs(library, "library", folder, texts), atol=1e-5)


def test_langchain_with_its_defaults(frameworks, bundle, embedding_bundle, embedder, tmp_path):  # noqa: F811
    with Server(tmp_path, bundle, "--embedding-bundle", embedding_bundle) as server:
        vectors = theirs(frameworks, "langchain", f"{server.url}/v1", TEXTS)
    np.testing.assert_allclose(vectors, embedder.embed(TEXTS), atol=1e-6)


def test_the_kiosk_example_finds_and_tells_a_fact(smol_fp32, tmp_path, tmp_path_factory):
    notes = {
        "hours.txt": "The museum opens at nine in the morning.\n\nIt is closed on Mondays.",
        "cafe.txt": "The cafe on the roof serves soup and cake.\n\nDogs must wait outside.",
        "tickets.txt": "A ticket costs 12 euros.\n\nThe cloakroom is in the basement.",
    }
    for name, text in notes.items():
        (tmp_path / name).write_text(text)
    example = runpy.run_path(str(REPOSITORY / "examples/kiosk_documents.py"))
    second = default_bundle(MINILM, tmp_path_factory)
    with edgespec.load(smol_fp32, embedding_bundle=second) as model:
        kiosk = example["Kiosk"](model, tmp_path)
        assert kiosk.find("Can I get something to eat?")[0][0] == "cafe.txt"
        answer, files = kiosk.answer("How much is a ticket?")
    assert (files[0], "12" in answer) == ("tickets.txt", True)
