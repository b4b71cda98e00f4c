import itertools
import random

import pytest

from edgespec_ros.sentences import Sentences

CASES = [
    ["Hello there.", "How are you?", "Fine!", "Bye"],
    ["It costs 3.50 at example.com today.", "Mr. and Mrs. Lee met Dr. J. R. Smith."],
    ["Take fruit, e.g. Apples, at 5 p.m. tomorrow.", "See No. 5 there.", "No.", "Not that."],
    ['He said "Stop!"', "Then he left (quickly).", "Wait...", "What?!", "“Go.”", "So did I.", "OK"],
    ['"Why?" she asked.', "It is 20 °C.", "The answer is 42.", "That's it."],
    ["你好。", "「走吗\uff1f」", "好\uff01"],
    ["नमस्ते।", "Ça va ?", "Très bien."],
    ["A" * 100 + ".", "B"],
]


def split(pieces):
    sentences = Sentences()
    return [one for piece in pieces for one in sentences.add(piece)] + sentences.finish()


@pytest.mark.parametrize("wanted", CASES)
def test_the_sentences_do_not_depend_on_the_pieces(wanted):
    text, generator = ("" if "。" in wanted[0] else " ").join(wanted), random.Random(0)
    assert split([text]) == split(text) == wanted
    for _ in range(50):
        cuts = [0, *sorted(generator.sample(range(len(text)), 5)), len(text)]
        assert split(text[a:b] for a, b in itertools.pairwise(cuts)) == wanted


def test_lines_are_sentences_and_rules_are_not():
    text = "Steps:\r\n\n1. Go left.\n2. Wait\n---\n**3. Sit.** Done"
    assert split(text) == ["Steps:", "1. Go left.", "2. Wait", "**3. Sit.**", "Done"]


def test_a_sentence_comes_with_the_first_letter_of_the_next():
    sentences = Sentences()
    assert [sentences.add(piece) for piece in ("Go", ".", " ", "N")] == [[], [], [], ["Go."]]


def test_no_word_is_lost_or_repeated():
    generator = random.Random(1)
    for _ in range(300):
        text = "".join(generator.choices([*'aB1.?"。 \n', "Dr", ". "], k=60))
        assert [c for c in "".join(split(text)) if c.isalnum()] == [c for c in text if c.isalnum()]
        assert split(text) == split([text])
