"""Exporting a vision model, and the commands."""

import json
import shutil

import pytest
import safetensors.torch

import edgespec
from edgespec import BundleError, ExportError, ImageError
from edgespec.bundle.manifest import ENCODER_FILES
from edgespec_export import export_bundle
from tests.support import checkpoints
from tests.support.pictures import asking, noise, url_part
from tests.support.vision import IMAGE


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.checkpoint(), tmp_path / "checkpoint")


def test_text_only_leaves_the_encoder_out_and_answers_text_alike(tiny, tmp_path, command):
    output = tmp_path / "text"
    flags = "--weights=fp32", "--prior-seconds=0", "--no-build", "--text-only"
    assert command("export", tiny.checkpoint(), "-o", output, *flags).returncode == 0
    manifest = json.loads((output / "manifest.json").read_text())
    assert "vision" not in manifest
    assert not ENCODER_FILES & {path.name for path in output.iterdir()}
    with edgespec.load(output) as text, edgespec.load(tiny()[1]) as seeing:
        one, other = (m.generate("Hello", max_tokens=9, logprobs=2) for m in (text, seeing))
        assert one.logprobs == other.logprobs
        with pytest.raises(ImageError, match="leave out --text-only"):
            text.generate("Hello", images=[noise()])


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma4-e2b"])
def test_info_counts_the_encoder_from_the_config_as_from_the_bundle(tiny, family, command):
    def info(*arguments):
        return json.loads(command("info", *arguments, "--json", "--board=orin-nx-8gb").stdout)

    bundle, checkpoint = tiny(family, "int8")[1], tiny.checkpoint(family)
    found, foretold, text = info(bundle), info(checkpoint), info(checkpoint, "--text-only")
    vision = found["vision"]
    assert (foretold["vision"], text["vision"]) == (vision, None)
    assert foretold["memory_bytes"] - text["memory_bytes"] >= found["vision_bytes"]
    assert found["vision_bytes"] == vision["memory_bytes"] > vision["parameters"]
    on_board = [report["boards"][0]["memory_bytes"] for report in (foretold, text)]
    assert on_board[0] - on_board[1] >= vision["gpu_memory_bytes"]
    with edgespec.load(bundle, drafter="none", record=False) as model:
        asked = asking("What?", url_part(noise(size=(640, 480))))
        history = model.input_processor.make(asked, None, False, {}).history
    assert history.count(IMAGE) == vision["image_tokens"]["auto"]
    assert f"auto {history.count(IMAGE)}," in command("info", bundle).stdout


def test_the_service_gets_the_encoder(seeing_bundle, model, command, fresh_home):
    assert command("service", "install", seeing_bundle, "--root", fresh_home / "r").returncode == 0
    (installed,) = (fresh_home / "r").rglob("encoder.bin")
    options = {"images": [noise()], "image_detail": "low", "max_tokens": 4}
    with edgespec.load(installed.parent, drafter="none", record=False) as copy:
        assert copy.generate("What?", **options).text == model.generate("What?", **options).text


def test_run_takes_images(seeing_bundle, model, bundle, tmp_path, command):
    paths = [tmp_path / "a b.png", tmp_path / "c.jpg"]
    for seed, path in enumerate(paths):
        noise(seed).save(path)
    flags = [f"--image={path}" for path in paths] + ["--image-detail=low", "--max-tokens=9"]
    found = json.loads(command("run", seeing_bundle, "What?", "--json", *flags).stdout)
    expected = model.generate("What?", images=paths, image_detail="low", max_tokens=9)
    assert found["token_ids"] == expected.token_ids
    paths[1].write_bytes(b"")
    for target, flag, message in [
        (tmp_path / "no bundle", flags[1], "c.jpg is damaged"),
        (seeing_bundle, "--image=missing.png", "Cannot read missing.png"),
        (bundle, flags[0], "takes no images"),
    ]:
        refused = command("run", target, "What?", flag)
        assert refused.returncode != 0
        assert message in refused.stderr


def test_the_settings_may_be_the_whole_processors(folder, tiny, tmp_path):
    own = folder / "preprocessor_config.json"
    settings = json.loads(own.read_text()) | {"do_image_splitting": False}
    (folder / "processor_config.json").write_text(
        json.dumps({"image_processor": settings}), "utf-16"
    )
    own.unlink()
    assert not export_bundle(str(folder), tmp_path / "b", "fp16").vision.preprocessing.splits


@pytest.mark.parametrize("name", ["preprocessor_config.json", "chat_template.json"])
def test_without_what_images_need_it_exports_text_and_says_so(folder, tmp_path, caplog, name):
    (folder / name).unlink()
    assert export_bundle(str(folder), tmp_path / "b", "fp32").vision is None
    assert "so the bundle takes only text" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"do_resize": False}, "do_resize is False"),
        ({"max_image_size": {"longest_edge": 40}}, "tiles of 40 pixels"),
        ({"size": {"longest_edge": 10**6}}, "longest_side=1000000"),
        ({"image_std": "wide"}, "not valid"),
        ({"image_std": [0, 0, 0]}, "not supported"),
    ],
)
def test_other_preprocessing_is_refused(folder, tmp_path, changes, message):
    checkpoints.edit_json(folder / "preprocessor_config.json", **changes)
    with pytest.raises(ExportError, match=f"{message}.*--text-only"):
        export_bundle(str(folder), tmp_path / "b", "fp32")


def test_a_tower_that_is_incomplete_or_differs_is_refused(folder, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            "edgespec.images.inputs._stretched", lambda t, h, w: t.reshape(h, w, -1)[::-1]
        )
        with pytest.raises(ExportError, match="vision encoder differs from transformers'"):
            export_bundle(str(folder), tmp_path / "b", "fp32")
    tensors = safetensors.torch.load_file(path := folder / "model.safetensors")
    del tensors["model.vision_model.post_layernorm.bias"]
    safetensors.torch.save_file({name: x.clone() for name, x in tensors.items()}, path)
    with pytest.raises(ExportError, match=r"no tensor vision_model\.post_layernorm\.bias"):
        export_bundle(str(folder), tmp_path / "b", "fp32")
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"token": 10**6},
        {"column": 1},
        {"preprocessing": {"patch": 2}},
        {"preprocessing": {"merge": 0}},
    ],
)
def test_a_vision_section_that_does_not_fit_is_damage(seeing_bundle, tmp_path, change):
    copy = shutil.copytree(seeing_bundle, tmp_path / "b")
    vision = json.loads((copy / "manifest.json").read_text())["vision"]
    how = vision["preprocessing"] | change.get("preprocessing", {})
    checkpoints.edit_manifest(copy, vision=vision | change | {"preprocessing": how})
    with pytest.raises(BundleError, match=r"manifest\.json is damaged.*vision"):
        edgespec.load(copy)
