"""Damaged files and malformed trees give an error or work, and never a traceback."""

import contextlib
import random

import numpy as np
import pytest

import edgespec
from edgespec.drafters import stored
from edgespec.drafters.datastore import Datastore
from edgespec.drafters.rest import Rest
from tests.support.drafters import ScriptedDrafter
from tests.support.targets import REPOSITORY

DATA = REPOSITORY / "tests/data"


@pytest.mark.parametrize(
    ("name", "read"),
    [("drafter-state-v1", stored.read_state), ("datastore-v1", stored.read_datastore)],
)
def test_a_flipped_bit_in_the_archives_headers(name, read, tmp_path):
    whole, model = (DATA / name).read_bytes(), ("abc", 20)
    assert read(DATA / name, *model)
    for position in [*range(100), *range(len(whole) - 500, len(whole))]:
        for bit in (1, 64):
            damaged = bytearray(whole)
            damaged[position] ^= bit
            (tmp_path / name).write_bytes(damaged)
            with contextlib.suppress(edgespec.DataError):
                assert read(tmp_path / name, *model)


def test_a_suffix_array_that_is_not_sorted():
    for seed in range(200):
        chance = random.Random(seed)
        tokens = np.int32([*chance.choices(range(2), k=20), -1])
        drafter = Rest(Datastore(tokens, np.int32(chance.sample(range(21), 21))))
        drafter.begin(chance.choices(range(2), k=5))
        assert len(drafter.draft(16)) <= 16


@pytest.mark.parametrize("token", [3.5, None])
def test_a_token_that_is_no_number(bundle, token):
    with pytest.raises(edgespec.OptionError, match="The drafter proposed"):
        edgespec.load(bundle, drafter=ScriptedDrafter([token] * 9), tree_size=2).generate("Hi")


def test_lookahead_gets_the_rows_that_it_needs(bundle):
    assert edgespec.load(bundle, drafter="lookahead")._decoder.sizer.rows_to_draft() >= 8
