"""Several answers to one request, and prompts as token ids."""

import collections

import pytest
import transformers

import edgespec
from tests.support.server import HELLO


@pytest.fixture(scope="module")
def plain(bundle):
    return edgespec.load(bundle, drafter="none")


def test_each_of_n_choices_has_the_next_seed(server, plain):
    expected = [plain.generate(HELLO, max_tokens=20, temperature=1, seed=s) for s in (7, 8, 9)]
    texts = {index: result.text for index, result in enumerate(expected)}
    assert len(set(texts.values())) == 3
    whole = server.chat(n=3, temperature=1, seed=7)
    assert {choice.index: choice.message.content for choice in whole.choices} == texts
    assert whole.usage.prompt_tokens == expected[0].prompt_tokens
    assert whole.usage.completion_tokens == sum(result.new_tokens for result in expected)

    ask = {"model": "any", "messages": HELLO, "max_tokens": 20, "n": 3, "temperature": 1, "seed": 7}
    *chunks, last = server.chat(stream=True, stream_options={"include_usage": True}, **ask)
    deltas = collections.defaultdict(list)
    for (choice,) in (chunk.choices for chunk in chunks):
        deltas[choice.index].append(choice.delta)
    assert {i: "".join(d.content or "" for d in own) for i, own in deltas.items()} == texts
    assert [own[0].role for own in deltas.values()] == ["assistant"] * 3
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_choices_without_a_seed_differ(server):
    assert len({c.message.content for c in server.chat(n=3, temperature=2).choices}) == 3


@pytest.mark.filterwarnings("ignore:deprecated")
def test_prompts_as_a_list_and_as_token_ids(server, plain, checkpoint):
    prompts, tokenizer = ["The museum", "A"], transformers.AutoTokenizer.from_pretrained(checkpoint)
    ids = [tokenizer.encode(prompt) for prompt in prompts]
    texts = [plain.generate(prompt, raw=True, max_tokens=16).text for prompt in prompts]
    assert plain.generate(ids[0], raw=True, max_tokens=16).text == texts[0]

    def complete(prompt, **more):
        return server.client.completions.create(model="any", prompt=prompt, **more)

    assert [choice.text for choice in complete(ids[0]).choices] == texts[:1]
    for given in (prompts, ids):
        answer = complete(given, n=2, logprobs=0)
        assert [(c.index, c.text) for c in answer.choices] == [(i, texts[i // 2]) for i in range(4)]
        assert [choice.logprobs.text_offset[0] for choice in answer.choices] == [0] * 4
        assert answer.usage.prompt_tokens == sum(map(len, ids))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": ["a", "word " * 5000], "stream": True}, "no room"),
        ({"prompt": [[1], [10**6]], "stream": True}, "token 1000000"),
        ({"prompt": ["a"] * 65, "n": 2}, "130 answers"),
    ],
)
def test_a_fault_in_any_prompt_is_refused_before_the_first_answer(server, fields, words):
    response = server.post("/v1/completions", **fields)
    assert (response.status_code, words in response.text) == (400, True), response.text


def test_structured_outputs(server):
    answer = server.chat(n=4, temperature=2, extra_body={"structured_outputs": {"regex": r"\d{3}"}})
    assert [(c.message.content.isdigit(), c.finish_reason) for c in answer.choices] == [
        (True, "stop")
    ] * 4
