"""Sizes and pixels against transformers' processors."""

import dataclasses
import math
import random

import numpy as np
import pytest
import transformers
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from edgespec.bundle.vision import BUDGETS, MOST_TILE_TOKENS, Preprocessing
from edgespec.images.tiling import tiling_of
from tests.support.pictures import noise

HALF = [0.5] * 3
SMOL = Preprocessing("tiles", 1, HALF, HALF, 16, 4, side=512, longest_side=2048, splits=True)
QWEN = Preprocessing("within_area", 3, HALF, HALF, 16, 2, least_tokens=64)
GEMMA = Preprocessing("to_area", 3, HALF, HALF, 16, 3)


def random_sizes(count, longest=5000):
    chance = random.Random(0)
    sides = [round(longest ** chance.random()) for _ in range(2 * count)]
    sizes = [(640, 480), (480, 640), (512, 512), (1, 200), (200, 1)]
    return sizes + [s for s in zip(sides[::2], sides[1::2], strict=True) if max(s) <= 200 * min(s)]


@pytest.mark.parametrize(("side", "longest"), [(24, 96), (26, 90), (24, 24)])
@pytest.mark.parametrize("splits", [True, False])
def test_tiles_have_the_processors_pixels(side, longest, splits):
    how = dataclasses.replace(
        SMOL, patch=4, merge=2, side=side, longest_side=longest, splits=splits
    )
    processor = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": longest},
        max_image_size={"longest_edge": side},
        do_image_splitting=splits,
        do_rescale=False,
        do_normalize=False,
    )
    for size in random_sizes(40, 300):
        picture, tiling = noise(size=size), tiling_of(size, how, math.inf)
        expected = processor(picture, return_row_col_info=True)
        assert tiling.cuts == (expected["cols"][0][0], expected["rows"][0][0]), size
        found = np.array(tiling.cut(picture, how.resample)).transpose(0, 3, 1, 2)
        assert np.array_equal(found, expected["pixel_values"][0]), size


def test_the_default_detail_is_one_tile_and_high_is_the_processors_own():
    tiles = {name: tiling_of((640, 480), SMOL, budget).count for name, budget in BUDGETS.items()}
    assert tiles == {"low": 1, "auto": 1, "high": 13, "original": 13}
    larger = dataclasses.replace(SMOL, patch=14, merge=2, side=364, longest_side=1456)
    assert tiling_of((640, 480), larger, BUDGETS["high"]).cuts == (2, 2)


@pytest.mark.parametrize("budget", [70, 280, 1120])
def test_areas_are_the_processors(budget):
    for width, height in random_sizes(2000):
        qwen = smart_resize(height, width, 32, 64 * 32**2, budget * 32**2)
        gemma = get_aspect_ratio_preserving_size(height, width, 16, 9 * budget, 3)
        for how, expected in ((QWEN, qwen), (GEMMA, gemma)):
            found = tiling_of((width, height), how, budget).tile
            assert found == expected[::-1]
            assert math.prod(found) <= MOST_TILE_TOKENS * how.token_side**2


def test_no_tile_has_more_tokens_than_the_encoder_takes():
    narrow = dataclasses.replace(QWEN, most_tokens=64)
    for size in random_sizes(2000):
        assert 0 < math.prod(tiling_of(size, narrow, math.inf).tile) <= 64 * 32**2
