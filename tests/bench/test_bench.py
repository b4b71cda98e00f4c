"""`edgespec bench`: its arithmetic, its files, resuming, and other servers."""

import contextlib
import html.parser
import http.server
import json
import threading

import numpy as np
import pytest

import edgespec
from edgespec.bench import methods, questions
from edgespec.bench.metrics import figures
from edgespec.bench.turn import Turn, ends_in_a_loop
from edgespec.cli.app import run_command
from edgespec.drafters.datastore import Datastore
from edgespec.drafters.stored import write_datastore
from edgespec.errors import DataError, OptionError
from edgespec.opening import open_bundle, open_tokenizer

MARKUP = "<script>alert(1)</script> $x^"
QUESTIONS = [
    {"question_id": 9, "category": "math", "turns": ["One and one?", "And then?"]},
    {"question_id": 3, "category": MARKUP, "turns": [MARKUP]},
    {"question_id": 5, "category": "qa", "turns": ["long " * 999]},
    {"question_id": 7, "category": "qa", "turns": ["Why?"]},
]


def turn(tokens, seconds, lengths=(), recounted=0, text="a", loops=False):
    return Turn(text, tokens, seconds, 0.5, list(lengths), recounted, loops)


def test_the_protocols_formulas_on_a_worked_example():
    baseline = [
        [turn(11, 1.5, recounted=9), turn(21, 2.5, recounted=19)],
        [turn(7, 2, recounted=6)],
    ]
    method = [
        [turn(11, 1, [1, 10]), turn(21, 1, [1, 8, 12])],
        [turn(7, 1, [1, 6], text="b", loops=True)],
    ]
    f = figures([method], [baseline])
    assert f.tokens_per_s == (32 / 2 + 7 / 1) / 2
    assert f.speed_up == pytest.approx(11.5 / ((28 / 4 + 6 / 2) / 2))
    assert f.mean_accepted == 39 / 7
    assert f.decode_speed_up == pytest.approx((30 / 1 + 6 / 0.5) / (30 / 3 + 6 / 1.5))
    assert (f.identical_answers, f.answers, f.looping_share, f.speed_up_std) == (1, 2, 0.5, None)
    slower = [[turn(16, 2), turn(16, 2)], [turn(7, 2)]]
    twice = figures([method, slower], [baseline, baseline])
    assert (twice.speed_up, twice.speed_up_std) == pytest.approx((1.725, 1.15 / 2**0.5))


def test_what_counts_as_a_loop():
    passage = list(range(20))
    assert ends_in_a_loop([99, *passage * 3, 0, 1])
    assert ends_in_a_loop([1] * 24)
    assert not any(map(ends_in_a_loop, ([], [1] * 23, [99] * 30 + passage * 2, passage * 3 + [99])))


def test_windows_files_and_blank_lines_give_the_same_questions(tmp_path):
    lines = [json.dumps(q) for q in QUESTIONS], ["Grüße\u2028!", '"Quoted"']
    for name, some in zip(("q.jsonl", "q.txt"), lines, strict=True):
        (path := tmp_path / name).write_text("\n".join(some), "utf-8")
        expected = questions.read_questions(path)
        assert len(expected) == len(some)
        for encoding in ("utf-8-sig", "utf-16"):
            path.write_bytes(("\r\n" + " \r\n\r\n".join(some) + "\r\n").encode(encoding))
            assert questions.read_questions(path) == expected


@pytest.mark.parametrize(
    "line",
    [
        "{",
        "[1]",
        '{"turns": []}',
        '{"turns": "text"}',
        '{"prompt": " "}',
        '{"prompt": "\\ud800"}',
        '{"prompt": "a", "question_id": 1}',
        '{"prompt": "a", "question_id": "x"}',
    ],
)
def test_a_malformed_line_is_named(line, tmp_path):
    (tmp_path / "q.jsonl").write_text(f'{{"prompt": "Hi"}}\n\n{line}\n')
    with pytest.raises(DataError, match=r"Line 3 of .*q.jsonl is malformed \(.+\); write"):
        questions.read_questions(tmp_path / "q.jsonl")


def test_the_built_in_set_has_the_six_tasks_and_they_take_turns():
    chosen = questions.select(questions.read_questions(None), per_task=2, turns=1)
    tasks = ["mt_bench", "translation", "summarization", "qa", "math_reasoning", "rag"]
    assert [q.task for q in chosen] == 2 * tasks
    assert [(q.question_id, len(q.turns)) for q in chosen[::6]] == [(1, 1), (3, 1)]


@pytest.fixture
def bench(bundle, tmp_path):
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))

    def run(*flags, output="out"):
        given = ["--questions", tmp_path / "q.jsonl", "-o", tmp_path / output, "--max-tokens", 20]
        run_command(["bench", *map(str, [bundle, *given, *flags])])
        return json.loads((tmp_path / output / "summary.json").read_text())

    return run


def test_a_run_writes_every_file(bench, bundle, tmp_path):
    summary = bench("--drafters", "racer-adaptive@8, pld", "--repeats", 2)
    assert list(summary["methods"]) == ["none", "racer-adaptive@8", "pld"]
    assert [skip["question_id"] for skip in summary["skipped"]] == [5]
    for name, tasks in summary["methods"].items():
        assert list(tasks) == ["overall", "mt_bench", MARKUP, "qa"]
        assert (tasks["overall"]["identical_answers"], tasks["overall"]["answers"]) == (6, 6)
        assert tasks["overall"]["peak_memory_bytes"] > 1e7
        lines = list(map(json.loads, (tmp_path / f"out/{name}.jsonl").read_text().splitlines()))
        assert [line["question_id"] for line in lines] == [3, 7, 9]
        assert set(lines[2]) == {
            "question_id",
            "category",
            "answer_id",
            "model_id",
            "choices",
            "tstamp",
        }
        first, second = lines[2]["choices"]
        assert set(first) == {
            "index",
            "turns",
            "decoding_steps",
            "new_tokens",
            "wall_time",
            "accept_lengths",
        }
        assert sum(first["accept_lengths"]) == sum(first["new_tokens"])
        assert len(first["accept_lengths"]) == sum(first["decoding_steps"])
        # Neither the warm-up nor the first repeat has taught the drafter anything.
        assert first["accept_lengths"] == second["accept_lengths"]
    cold = edgespec.load(bundle, drafter="pld").generate("One and one?", max_tokens=20)
    assert first["turns"][0] == cold.text.strip()

    tags, page = [], (tmp_path / "out/report.html").read_text()
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert "script" not in dict(tags)
    assert [a["src"][:11] for tag, a in tags if tag == "img"] == ["data:image/"] * 3
    report = (tmp_path / "out/report.md").read_text()
    assert "Skipped question 5" in report
    assert "4 questions, 2 times;" in report


def test_an_interrupted_run_resumes(bench, tmp_path, monkeypatch):
    asked, answer = [], methods.LocalMethod.answer

    def spy(self, messages, options):
        if options["max_tokens"] == 20:
            asked.append(messages[0]["content"][:4])
            if asked[-1] == "Why?" and asked.count("Why?") == 1:
                raise KeyboardInterrupt
        return answer(self, messages, options)

    monkeypatch.setattr(methods.LocalMethod, "answer", spy)
    with contextlib.suppress(FileNotFoundError, KeyboardInterrupt):
        bench("--drafters", "racer@4")
    with (tmp_path / "out/journal.ndjson").open("a") as journal:
        journal.write('{"repeat": 0, "quest')
    before = len(asked)
    assert bench("--drafters", "racer@4")["methods"]["racer@4"]["overall"]["answers"] == 3
    assert asked[before:] == ["Why?", "Why?"]
    with pytest.raises(DataError, match=r'methods \["none", "racer@4"\], and not \["none", "pld"'):
        bench("--drafters", "pld")
    with pytest.raises(DataError, match="holds other files"):
        bench(output=".")


WHOLE = b"""data: {"choices": [{"delta": {"content": "all at once"}, "finish_reason": "stop"}]}

data: {"choices": [{"delta": {}}], "usage": {"completion_tokens": 9}}

"""


@contextlib.contextmanager
def server(fail, keys=None):
    """Streams three words. After the warm-up and one question, `fail` takes over."""
    bodies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(b'{"data": [{"id": "other"}]}' if self.path == "/v1/models" else b"")

        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if fail and len(bodies) > 8:
                return fail(self)
            events = [{"choices": [{"delta": {"content": word}}]} for word in ("a", " b", " c")]
            events += [{"choices": [{"delta": {}, "finish_reason": "stop"}]}]
            events += [{"choices": [], "usage": {"completion_tokens": 4}}]
            return self.reply("".join(f"data: {json.dumps(e)}\n\n" for e in events).encode())

        def reply(self, body, status=200, kind="text/event-stream"):
            if keys is not None:
                keys.add(self.headers["Authorization"])
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}", bodies
        listening.shutdown()


def test_a_server_is_compared(bench, tmp_path):
    with server(None) as (url, bodies):
        summary = bench("--drafters", "none", "--against", url)
    assert summary["methods"]["server"]["overall"]["mean_accepted"] is None
    (choice,) = json.loads((tmp_path / "out/server.jsonl").read_text().splitlines()[2])["choices"]
    assert (choice["turns"], choice["new_tokens"]) == (["a b c"] * 2, [4, 4])
    assert (bodies[7]["model"], bodies[7]["messages"][1]["content"]) == ("other", "a b c")


@pytest.mark.parametrize(
    "fail",
    [
        lambda h: h.reply(b"", 500),
        lambda h: h.reply(b"data: {\n\n"),
        lambda h: h.reply(b""),
        lambda h: None,
        lambda h: h.reply(WHOLE.replace(b"9", b"1e999")),
        lambda h: h.reply(b"{}", kind="application/json"),
    ],
    ids=["status", "garbage", "cut short", "no reply", "no count", "no stream"],
)
def test_a_failing_server_loses_only_its_own_column(bench, fail):
    with server(fail) as (url, _):
        summary = bench("--drafters", "pld", "--against", url + "/v1/")
    assert (list(summary["methods"]), list(summary["failed"])) == (["none", "pld"], ["server"])
    assert summary["methods"]["pld"]["overall"]["answers"] == 3


@pytest.mark.parametrize(
    "names", [["reasoning_content"], ["reasoning"], ["reasoning_content", "reasoning"]], ids=str
)
def test_a_servers_reasoning_counts_once_under_either_name(bench, tmp_path, names):
    thought = json.dumps({"choices": [{"delta": dict.fromkeys(names, "Hm, ")}]})
    with server(lambda handler: handler.reply(f"data: {thought}\n\n".encode() + WHOLE)) as (url, _):
        bench("--drafters", "none", "--against", url)
    (choice,) = json.loads((tmp_path / "out/server.jsonl").read_text().splitlines()[1])["choices"]
    assert choice["turns"] == ["Hm, all at once"]


def test_a_servers_model_needs_a_server(bench):
    with pytest.raises(OptionError, match="add --against URL"):
        bench("--against-model", "other")


def test_each_of_several_servers_has_a_column(bench):
    with server(lambda handler: None) as (failing, _), server(None) as (sound, _):
        summary = bench("--drafters", "none", "--against", failing, "--against", sound)
    assert (list(summary["methods"]), list(summary["failed"])) == (["none", "server-2"], ["server"])


def test_a_key_goes_only_to_its_own_server(bench, monkeypatch):
    monkeypatch.setenv("EDGESPEC_AGAINST_KEY", "first")
    monkeypatch.setenv("EDGESPEC_AGAINST_KEY_3", "third")
    seen = [set(), set(), set()]
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(server(None, keys))[0] for keys in seen]
        bench("--drafters", "none", *(f"--against={url}" for url in urls))
    assert seen == [{"Bearer first"}, {None}, {"Bearer third"}]


def test_an_answer_in_one_piece_has_no_decoding_speed_and_no_warm_up_is_asked_again(bench):
    with server(lambda handler: handler.reply(WHOLE)) as (url, bodies):
        summary = bench("--drafters", "none", "--against", url)
    assert summary["methods"]["server"]["qa"]["decode_tokens_per_s"] is None
    assert not any(body["messages"] == bodies[0]["messages"] for body in bodies[6:])


def test_a_corpus_counts_only_for_its_readers_and_must_stay_the_same(bench, bundle, tmp_path):
    fingerprint = open_tokenizer(open_bundle(bundle)).fingerprint

    def write_corpus(length):
        tokens = np.append(np.zeros(length, np.int32), np.int32(-1))
        corpus = Datastore(tokens, np.arange(length, -1, -1, dtype=np.int32))
        write_datastore(tmp_path / "corpus", fingerprint, corpus)

    write_corpus(9_000_000)
    flags = ["--drafters", "pld,rest", "--datastore", tmp_path / "corpus"]
    peaks = {
        name: f["overall"]["peak_memory_bytes"] for name, f in bench(*flags)["methods"].items()
    }
    assert peaks["rest"] - peaks["pld"] > 30e6
    write_corpus(5)
    with pytest.raises(DataError, match="a run with other drafter files;"):
        bench(*flags)


def test_json_lines_are_recognised_with_spaces_and_numbered_without_clashes(tmp_path):
    path = tmp_path / "q.txt"
    path.write_text('{ "prompt": "a", "question_id": 2}\n{"prompt": "b"}')
    assert [(q.question_id, q.turns) for q in questions.read_questions(path)] == [
        (2, ("a",)),
        (3, ("b",)),
    ]
