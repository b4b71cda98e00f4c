"""SmolVLM-256M-Instruct at fp32, against transformers and in the camera example."""

import runpy

import pytest
import torch
import transformers
from matplotlib import cbook
from PIL import Image

import edgespec
from edgespec_export import export_bundle
from tests.support import sharing
from tests.support.pictures import asking, saved, shape
from tests.support.server import Server
from tests.support.targets import REPOSITORY

pytestmark = pytest.mark.exhaustive

SMOL_VLM, NEW_TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", 24
#: How transformers' processor cuts as many tiles. `high` is its default.
SETTINGS = {"auto": {"do_image_splitting": False}, "high": {}}


@pytest.fixture(scope="module")
def real_bundle(tmp_path_factory):
    path = sharing.run_folder(tmp_path_factory) / "smol-vlm-fp32"
    return sharing.made_once(path, lambda to: export_bundle(SMOL_VLM, to, "fp32"))


def photograph():
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        return Image.open(file).convert("RGB")


def test_prompt_ids_and_greedy_text_are_those_of_transformers(real_bundle):
    processor = transformers.AutoProcessor.from_pretrained(SMOL_VLM)
    original = transformers.AutoModelForImageTextToText.from_pretrained(
        SMOL_VLM, dtype=torch.float32
    )

    def both(pictures, detail):
        messages = asking("Describe this.", *({"type": "image", "image": p} for p in pictures))
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=pictures, return_tensors="pt", **SETTINGS[detail])
        ours = model.input_processor.make(messages, None, False, {"image_detail": detail})
        assert ours.history == inputs["input_ids"][0].tolist()
        return messages, inputs

    lengths = []
    with edgespec.load(real_bundle, tree_size=4, record=False) as model:
        for detail in SETTINGS:
            both([shape(), photograph()], detail)
        for picture, detail in [(photograph(), "auto"), (shape("blue", size=(640, 150)), "high")]:
            messages, inputs = both([picture], detail)
            expected = original.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
            found = model.generate(messages, image_detail=detail, max_tokens=NEW_TOKENS)
            text = processor.decode(expected[0, found.prompt_tokens :], skip_special_tokens=True)
            assert found.text.strip() == text.strip()
            lengths.append(found.new_tokens)
    assert max(lengths) > 4


def test_the_camera_example_sorts_what_it_sees(real_bundle, tmp_path):
    decide = runpy.run_path(str(REPOSITORY / "examples/camera_command.py"))["decide"]
    with Server(tmp_path, real_bundle, "--tree-size=4") as server:
        for colour, form, side in [("red", "circle", "left"), ("blue", "square", "right")]:
            command = decide(server.client, saved(shape(colour, form), "JPEG"))
            assert (command.item.colour, command.item.shape, command.bin) == (colour, form, side)
