"""The examples in the docs, run as they stand."""

from edgespec.server.warm_prompts import read_warm_prompts
from tests.support.docs import example


def test_an_urgent_decision_during_a_story(server, capsys):
    server.order("slow")
    code = example("robots.md", "Priorities").replace("max_tokens=200", "max_tokens=80")
    exec(code.replace("http://localhost:8000", server.url), {})
    assert capsys.readouterr().out.split("\n")[0] in ("stop", "go")
    assert server.records[-1]["new_tokens"] == 80


def test_a_long_chat(server):
    server.order("say Yes.")
    exec(example("robots.md", "Long chats"), names := {"client": server.client})
    assert {names["say"]("q " * 40) for _ in range(12)} == {"Yes."}
    assert [message["role"] for message in names["messages"][:2]] == ["system", "user"]
    assert len(names["messages"]) < 20


def test_responses(server, capsys):
    server.order("say Servo.")
    exec(example("api.md", "Responses"), {"client": server.client})
    assert capsys.readouterr().out == "Servo.\n"


def test_warm_prompts(tmp_path):
    (tmp_path / "warm.json").write_text(example("configuration.md", "Warm prompts"))
    requests = read_warm_prompts(tmp_path / "warm.json")
    assert [len(request.tools or ()) for request in requests] == [0, 1]
