"""An export leaves no half bundle, and destroys nothing."""

import os
import resource
import shutil
import signal
from pathlib import Path

import pytest

from edgespec import ExportError
from edgespec.bundle.reader import Bundle
from edgespec.priming import study
from edgespec.storage import atomic
from edgespec_export import export, export_bundle
from tests.support import commands


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("stage", [(export, "write_graph"), (study, "transcribe")])
def test_an_interrupted_export_keeps_the_earlier_bundle(
    checkpoint, bundle, number, stage, tmp_path
):
    output = shutil.copytree(bundle, tmp_path / "bundle")

    def signal_at_the_stage():
        setattr(*stage, lambda *_: os.kill(os.getpid(), number))

    arguments = ["export", checkpoint, "-o", output, "--weights", "fp16"]
    done = commands.forked(*arguments, prepare=signal_at_the_stage)
    assert "Traceback" not in done.stderr
    assert Bundle(output, recheck=True).manifest.weights == "int8"
    if number == signal.SIGKILL:
        assert done.returncode == -number
    else:
        assert (done.returncode, listing(tmp_path)) == (128 + number, ["bundle"])

    export_bundle(str(checkpoint), output, "fp16")
    assert Bundle(output, recheck=True).manifest.weights == "fp16"
    assert listing(tmp_path) == ["bundle"]


def test_a_disk_that_fills_up_midway(checkpoint, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    done = commands.forked("export", checkpoint, "-o", tmp_path / "b", prepare=limit_file_size)
    commands.assert_one_sentence(done, "Cannot write", "free some disk space")
    assert listing(tmp_path) == []


def test_replacing_without_an_atomic_exchange(checkpoint, bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    output = shutil.copytree(bundle, tmp_path / "bundle")
    (output / "manifest.json").unlink()
    export_bundle(str(checkpoint), output, "fp16")
    assert (Bundle(output).manifest.weights, listing(tmp_path)) == ("fp16", ["bundle"])


def test_other_files_are_never_replaced(checkpoint, bundle, tmp_path):
    annotated = shutil.copytree(bundle, tmp_path / "annotated")
    (annotated / "notes.txt").write_text("mine")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/manifest.json").write_text('{"name": "a web app"}')
    for output in (annotated, annotated / "notes.txt", tmp_path / "site", checkpoint):
        with pytest.raises(ExportError, match="choose another --output"):
            export_bundle(str(checkpoint), output)
    assert (annotated / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "kind"),
    [("bundle-v2", "bundle"), ("embedding-v1", "embedding bundle"), ("head-v1", "draft head")],
)
def test_what_was_exported_is_not_taken_for_a_checkpoint(checkpoint, name, kind, tmp_path):
    exported = str(Path(__file__).parents[1] / "data" / name)
    for model, adapter in ((exported, None), (str(checkpoint), exported)):
        with pytest.raises(ExportError, match=f"is an exported {kind}, and no checkpoint"):
            export_bundle(model, tmp_path / "new", adapter=adapter)


def test_the_current_folder_is_not_replaced(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ExportError, match="current folder"):
        export_bundle(str(checkpoint), Path())


def test_the_same_checkpoint_gives_the_same_files(checkpoint, bundles, tmp_path):
    again = export_bundle(str(checkpoint), tmp_path / "new/folders/bundle", "int4")
    assert again.files == Bundle(bundles["int4"]).manifest.files
