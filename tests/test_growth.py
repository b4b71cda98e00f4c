"""Endless input is refused, long input goes by pieces, and nothing is left behind."""

import random
from pathlib import Path

import pytest

from edgespec.bench.questions import read_questions
from edgespec.cli import datastore
from edgespec.errors import DataError
from edgespec.storage.atomic import replacing_file
from edgespec.storage.text import MOST_TEXT_BYTES, read_text
from tests.support import commands


def test_a_file_without_an_end_is_refused():
    with pytest.raises(DataError, match="has more than 100 MB; give a shorter"):
        read_text(Path("/dev/zero"))


def test_standard_input_has_the_same_limit(bundle):
    done = commands.in_process("run", bundle, stdin=b"y" * (MOST_TEXT_BYTES + 1))
    commands.assert_one_sentence(done, "Standard input has more than 100 MB")


@pytest.mark.parametrize("alphabet", ["ab \n", "ab ", "ab"])
def test_a_corpus_is_tokenised_in_small_pieces_however_its_lines_run(alphabet):
    text = "".join(random.Random(0).choices(alphabet, k=450_000))
    pieces = datastore._PIECE.findall(text)
    assert "".join(pieces) == text
    assert max(map(len, pieces)) <= 100_001
    assert all(piece.endswith("\n") for piece in pieces[:-1]) == ("\n" in alphabet)


def test_questions_without_a_number_take_the_next_free_one(tmp_path):
    lines = [f'{{"prompt": "a", "question_id": {n}}}' for n in (3, 4, 5, 8)] + [
        '{"prompt": "b"}'
    ] * 3
    (tmp_path / "q.jsonl").write_text("\n".join(lines))
    numbers = [question.question_id for question in read_questions(tmp_path / "q.jsonl")]
    assert numbers == [3, 4, 5, 8, 6, 7, 9]


def test_a_killed_writers_scratch_file_goes_and_a_live_ones_stays(tmp_path, monkeypatch):
    target = tmp_path / "state[1]"
    for name in (".state[1].77", ".state[1].backup"):
        (tmp_path / name).write_text("old")
    with replacing_file(target) as first:
        first.write(b"first")
        monkeypatch.setattr("os.getpid", lambda: 1)
        with replacing_file(target) as second:
            second.write(b"second")
    assert {path.name for path in tmp_path.iterdir()} == {target.name, ".state[1].backup"}
    assert target.read_bytes() == b"first"
