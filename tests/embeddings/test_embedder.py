"""`embed` from Python."""

import json
import random
import runpy
import shutil
import string
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import edgespec
from edgespec.storage.disk import sha256_of
from tests.support.checkpoints import edit_manifest
from tests.support.embeddings import MOST_TOKENS, TEXTS, WIDTH, cosines, mean_vectors
from tests.support.marks import exhaustive_only
from tests.support.targets import REPOSITORY
from tests.test_fuzz import mutations


def test_int8_is_close_to_transformers(embedder, source):
    vectors = embedder.embed(TEXTS)
    assert (vectors.shape, vectors.dtype) == ((len(TEXTS), WIDTH), np.float32)
    assert cosines(vectors, mean_vectors(source, TEXTS)).min() > 0.999


def test_a_vector_depends_on_no_other_text_or_thread(embedder):
    chance = random.Random(0)
    letters = string.ascii_lowercase + "    "
    texts = ["".join(chance.choices(letters, k=chance.randrange(30))) for _ in range(300)]
    with ThreadPoolExecutor(3) as pool:
        alone = list(pool.map(embedder.embed, texts))
    np.testing.assert_allclose(embedder.embed(iter(texts)), alone, atol=1e-6)


def test_a_text_that_is_too_long_is_refused_or_cut_on_request(embedder):
    fitting = "the " * (MOST_TOKENS - 2)
    with pytest.raises(edgespec.PromptTooLongError, match=r"Text 1 has 39 tokens.* at most 38;"):
        embedder.embed([fitting, fitting + "lift"])
    with pytest.raises(edgespec.PromptTooLongError, match=r"has over \d{3} tokens.* at most 38;"):
        embedder.embed(fitting * 100_000)
    for long in (fitting + "lift", " " * 50_000 + fitting + "lift " * 100_000):
        assert np.array_equal(embedder.embed(long, truncate=True), embedder.embed(fitting))
    assert np.array_equal(embedder.embed("where is the", truncate=4), embedder.embed("where is"))


def test_prompts_and_dimensions(embedder):
    whole = embedder.embed("where: exit")
    assert np.array_equal(embedder.embed("exit", prompt_name="query"), whole)
    cut = embedder.embed("where: exit", dimensions=5)
    np.testing.assert_allclose(cut, whole[:5] / np.linalg.norm(whole[:5]), atol=1e-6)
    assert embedder.embed([]).shape == (0, WIDTH)


@pytest.mark.parametrize(
    ("texts", "options", "words"),
    [
        (None, {}, "NoneType"),
        (b"bytes", {}, "bytes"),
        (["a", 5], {}, "Text 1 is of type int"),
        ("\ud800", {}, "not valid Unicode"),
        ("a", {"dimensions": 33}, "from 1 to 32"),
        ("a", {"truncate": 2}, "from 3 to 38"),
        ("a", {"prompt_name": "passage"}, "choose from query"),
    ],
)
def test_bad_input(embedder, texts, options, words):
    with pytest.raises(edgespec.EdgespecError, match=words):
        embedder.embed(texts, **options)


def test_beside_a_language_model(bundle, embedding_bundle, embedder):
    with edgespec.load(bundle, embedding_bundle=embedding_bundle) as model:
        assert np.array_equal(model.embed(TEXTS), embedder.embed(TEXTS))
    with pytest.raises(edgespec.BackendError, match="closed"):
        model.embed("a")
    with edgespec.load(bundle) as model, pytest.raises(edgespec.OptionError, match="embedding_b"):
        model.embed("a")
    with pytest.raises(edgespec.BundleError, match="makes no embeddings"):
        edgespec.load(bundle, embedding_bundle=bundle)


def test_embedding_format_1():
    vector = edgespec.load_embedder(REPOSITORY / "tests/data/embedding-v1").embed(
        "Where is exit 2?"
    )
    np.testing.assert_allclose(vector[:4], [-0.3842, -0.4314, 0.0732, -0.3704], atol=2e-3)


@pytest.mark.parametrize(
    "name", ["encoder.json", "manifest.json", "tokenizer.json", exhaustive_only("encoder.bin")]
)
def test_damage_that_has_the_right_checksum_gives_an_error_or_vectors(
    embedding_bundle, fresh_home, request, name
):
    copy, refused = shutil.copytree(embedding_bundle, fresh_home / "copy"), 0
    files = json.loads((copy / "manifest.json").read_text())["files"]
    for data in mutations((copy / name).read_bytes(), request.config.getoption("fuzz_rounds")):
        (copy / name).write_bytes(data)
        record = {name: {"bytes": len(data), "sha256": sha256_of(copy / name)}}
        try:
            edit_manifest(copy, **({"files": files | record} if name in files else {}))
        except (ValueError, RecursionError):
            continue
        try:
            with edgespec.load_embedder(copy) as embedder:
                assert np.isfinite(embedder.embed("exit")).all()
        except edgespec.EdgespecError:
            refused += 1
    assert refused > (5 if name.endswith(".json") else 0)


def test_the_kiosk_example(bundle, embedding_bundle, tmp_path):
    example = runpy.run_path(str(REPOSITORY / "examples/kiosk_documents.py"))
    (tmp_path / "floors").mkdir()
    (tmp_path / "hours.txt").write_text("open 9-17\n\nshut on 1 may", "utf-16", newline="\r\n")
    (tmp_path / "floors/lift.md").write_text("where is\nthe lift", "utf-8-sig")
    (tmp_path / "map.png").write_bytes(b"\x89PNG")
    (tmp_path / "._hours.txt").write_bytes(b"\0\5\x16\7\xff")
    with edgespec.load(bundle, embedding_bundle=embedding_bundle) as model:
        kiosk = example["Kiosk"](model, tmp_path)
        assert len(kiosk.passages) == 3
        assert kiosk.find("Shut on 1 May")[0] == ("hours.txt", "shut on 1 may")
        assert kiosk.answer("Where is the lift")[1] == ["floors/lift.md", "hours.txt"]
    for data in ("caf\u00e9 ".encode("cp1252"), "tea".encode("utf-16-le")):
        (tmp_path / "menu.txt").write_bytes(data)
        with pytest.raises(SystemExit, match=r"menu\.txt is not in UTF-8"):
            example["read_passages"](tmp_path)
