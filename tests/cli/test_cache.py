"""`edgespec cache`. Nothing but the cache's own files may go, and no process may notice."""

import contextlib
import json
import random
import shutil
import subprocess
from pathlib import Path

import pytest

import edgespec
from edgespec.backends.cache import builds_folder
from edgespec.backends.cpu.build import CpuBuilder
from edgespec.bundle.manifest import checksum_of
from edgespec.bundle.reader import Bundle
from edgespec.device.records import records_path
from edgespec.storage.atomic import replacing_folder
from edgespec.storage.paths import cache_home
from tests.support import commands

pytestmark = pytest.mark.usefixtures("fresh_home")
DATA = Path(__file__).parents[1] / "data"


def answer(bundle):
    with edgespec.load(bundle, drafter="none", context=200) as model:
        return model.generate("Hello", max_tokens=4, temperature=0).token_ids


def named(model, folder):
    """A bundle of that model."""
    shutil.copytree(DATA / "bundle-v1", folder)
    fields = json.loads((folder / "manifest.json").read_text())
    fields["source"]["model"] = model
    (folder / "manifest.json").write_text(json.dumps(fields | {"checksum": checksum_of(fields)}))
    return folder


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def cache(command):
    def run(*arguments):
        done = command("cache", *arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr

    return run


@pytest.fixture
def models(cache):
    return lambda: [entry["model"] for entry in cache("list", "--json")["entries"]]


@pytest.fixture
def two(tmp_path):
    """Both built: a user's own bundle, and an automatic export."""
    own = named("acme/Small", tmp_path / "own")
    exported = named("acme/large", cache_home() / "bundles/acme--large")
    answer(own), answer(exported)
    return own, exported


def test_an_empty_cache_is_not_even_created(cache):
    assert "Nothing is cached" in cache("list")
    assert cache("list", "--json")["entries"] == []
    assert "Nothing to delete" in cache("clean", "--all")
    assert not cache_home().exists()


def test_the_list_has_each_model_and_its_true_size(cache, two):
    listing = cache("list", "--json")
    for entry, bundle in zip(listing["entries"], two, strict=True):
        opened = Bundle(bundle)
        folders = [builds_folder(opened.id), *[bundle] * bundle.is_relative_to(cache_home())]
        size = sum(len(data) for folder in folders for data in files_in(folder).values())
        expected = opened.id, opened.manifest.source.model, "int4", str(bundle), size, 0
        keys = "id", "model", "weights", "bundle", "bytes", "stale_bytes"
        assert tuple(entry[key] for key in keys) == expected
    assert listing["bytes"] == sum(entry["bytes"] for entry in listing["entries"])
    _, small, large, _, total = cache("list").splitlines()
    assert small.startswith("acme/Small")
    assert "export, cpu-" in large
    assert total.startswith(f"Total: {listing['bytes'] / 1e3:.0f} kB")


def test_an_automatic_export_is_listed_deleted_and_made_again(cache, checkpoint):
    expected = answer(checkpoint)
    assert "Nothing stale" in cache("clean")
    assert "tiny" in cache("list")
    assert "export, cpu-" in cache("clean", "tiny")
    assert files_in(cache_home()) == {}
    assert answer(checkpoint) == expected


@pytest.mark.parametrize("by", ["name", "last part", "id", "short id", "folder"])
def test_one_model_goes_and_the_users_files_stay(cache, models, two, by):
    own, _ = two
    key, before = Bundle(own).id, files_in(own) | files_in(records_path().parent)
    names = {"name": "acme/Small", "last part": "small", "id": key, "short id": key[:8]}
    assert "would free" in cache("clean", names.get(by, own), "--dry-run")
    assert models() == ["acme/Small", "acme/large"]
    assert "Freed" in cache("clean", names.get(by, own))
    assert models() == ["acme/large"]
    assert not list(cache_home().rglob(f"{key}*"))
    assert files_in(own) | files_in(records_path().parent) == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["acme/large", "huge"], "Nothing is cached for 'huge'"),
        ([""], "Nothing is cached"),
        ([".."], "Nothing is cached"),
        (["large"], "acme/large or other/large"),
        (["acme/large", "--all"], "one or the other"),
        (["--tunings"], "add a model"),
    ],
)
def test_a_mistake_deletes_nothing(command, two, tmp_path, arguments, words):
    answer(named("other/large", tmp_path / "other"))
    before = files_in(cache_home())
    commands.assert_one_sentence(command("cache", "clean", *arguments), words)
    assert files_in(cache_home()) == before


def test_a_tuning_goes_only_when_it_is_asked_for(cache, models, two):
    tuning = builds_folder(Bundle(two[0]).id) / "tuning.json"
    shutil.copy(DATA / "tuning-v1.json", tuning)
    shutil.rmtree(two[0])
    cache("clean")
    assert "Kept the tuning of acme/Small" in cache("clean", "--all")
    assert (tuning.exists(), models()) == (True, ["acme/Small"])
    assert "tuning" in cache("clean", "acme/Small", "--tunings")
    assert files_in(cache_home()) == {}


def test_only_what_is_stale_goes_by_default(cache, two, tmp_path, monkeypatch):
    sound = files_in(cache_home())
    gone = named("gone", tmp_path / "gone")
    cut = named("acme/cut", cache_home() / "bundles/acme--cut")
    answer(gone), answer(cut)
    shutil.rmtree(gone)
    (cut / "weights.bin").write_text("cut")
    # As the first release wrote them: an export without a stamp, and weights within the build.
    named("old", cache_home() / "bundles/old-0123456789ab")
    for name, text in [
        (f"builds/{'a' * 20}/cpu-avx2/build.json", '{"key": {"layout": "3"}, "checksums": {}}'),
        (f"builds/{'a' * 20}/cpu-avx2/packed.bin", "weights"),
        (f"builds/{Bundle(two[0]).id}/cuda-sm_87/build.json", "[damaged"),
        (f"builds/{Bundle(two[0]).id}/.weights-gpu.partial/packed.bin", "half"),
        ("bundles/.acme--huge.partial/weights.bin", "half"),
        ("bundles/acme--empty/manifest.json", ""),
        (".selftest-x1/weights.bin", "random"),
    ]:
        (cache_home() / name).parent.mkdir(parents=True, exist_ok=True)
        (cache_home() / name).write_text(text)
    before = cache("list", "--json")
    assert "`edgespec cache clean` frees" in cache("list")
    cache("clean")
    assert files_in(cache_home()) == sound
    assert cache("list", "--json")["bytes"] == before["bytes"] - before["stale_bytes"]
    monkeypatch.setattr(CpuBuilder, "pack", lambda *_: pytest.fail("built again"))
    assert answer(two[0]) == answer(two[1])


def test_what_a_user_put_into_the_cache_folder_stays(cache, models, two, tmp_path):
    own, exported = two
    root, build = cache_home(), next(builds_folder().glob("*/cpu-*"))
    kept = files_in(named("mine", root / "bundles/mine")) | files_in(own)
    for path in (root / "runs.jsonl", exported / "state.npz", build.parent / "notes.txt"):
        kept[path] = b"mine"
        path.write_text("mine")
    for link in (root / "bundles/acme--link", builds_folder("b" * 20), build / "link"):
        link.symlink_to(own)
    cache("clean", "--all", "--tunings")
    assert models() == []
    assert files_in(root) | files_in(own) == kept


def test_any_damage_is_listed_and_cleaned(cache, two):
    expected, whole, chance = answer(two[0]), files_in(cache_home()), random.Random(0)
    wrong = [b"", b"[]", b"null", b'{"key": 5, "checksums": 5}', b"\xff", b'{"path": "\\u0000"}']
    for _ in range(12):
        for path, data in whole.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(chance.choice(wrong) if chance.random() < 0.3 else data)
            if chance.random() < 0.1:
                path.unlink()
        cache("list"), cache("clean")
        assert cache("list", "--json")["stale_bytes"] == 0
        cache("clean", "--all")
        assert files_in(cache_home()) == {}
    assert answer(two[0]) == expected


def test_a_loaded_model_goes_on(cache, two):
    with edgespec.load(two[1]) as model:
        expected = model.generate("Hello", max_tokens=4, temperature=0).token_ids
        cache("clean", "--all")
        assert files_in(cache_home()) == {}
        assert (
            model.generate("Hello", max_tokens=4, temperature=0, caller="new").token_ids == expected
        )


def test_cleaning_waits_for_a_build(two, tmp_path, monkeypatch):
    pack, cleaners = CpuBuilder.pack, []

    def pack_beside_a_cleaner(*arguments):
        pack(*arguments)
        clean = [*commands.EDGESPEC, "cache", "clean", "--all"]
        cleaners.append(stack.enter_context(subprocess.Popen(clean, stderr=subprocess.PIPE)))
        assert b"Waiting for another process" in cleaners[0].stderr.readline()

    monkeypatch.setattr(CpuBuilder, "pack", pack_beside_a_cleaner)
    with contextlib.ExitStack() as stack:
        assert len(answer(named("new", tmp_path / "new"))) == 4
        assert cleaners[0].wait() == 0
    assert files_in(cache_home()) == {}


def test_a_build_by_an_earlier_release_is_skipped(cache, models, two):
    """It locks only the folder that it writes."""
    with replacing_folder(builds_folder(Bundle(two[0]).id) / "cuda-sm_87", "") as staging:
        (staging / "packed.bin").write_text("half")
        assert "Skipped acme/Small" in cache("clean", "--all")
    assert models() == ["acme/Small"]
    assert (staging.with_name("cuda-sm_87") / "packed.bin").exists()


def test_a_file_that_cannot_be_deleted(two, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(shutil, "rmtree", refuse)
    done = commands.in_process("cache", "clean", "--all")
    commands.assert_one_sentence(done, "Cannot delete", "Permission denied")
