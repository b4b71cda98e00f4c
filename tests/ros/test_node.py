"""The node under a real rclpy, with the real service."""

import json
import signal

import jsonschema
import pytest

from tests.support import boards
from tests.support.docs import example
from tests.support.ros import ABORTED, CANCELED, ERROR, OK, SUCCEEDED, Ros
from tests.support.server import Server, wait_for
from tests.support.targets import REPOSITORY

pytestmark = pytest.mark.exhaustive

KEY = "a-key-for-the-tests"
ENDLESS = json.dumps({"type": "string", "minLength": 3000})


def serve(folder, bundle):
    env = {"EDGESPEC_SYSROOT": folder / "orin", "EDGESPEC_API_KEY": KEY}
    server = Server(folder, bundle, "--socket", folder / "api", "--drafter=none", env=env)
    server.http.auth = lambda request: (
        request.headers.update({"Authorization": f"Bearer {KEY}"}) or request
    )
    return server


@pytest.fixture(scope="module")
def running(bundle, tmp_path_factory):
    """A test that restarts the server puts the new one in the list."""
    folder = tmp_path_factory.mktemp("ros")
    boards.make_tree(folder / "orin", "agx-orin")
    (folder / "key").write_text(f"{KEY}\r\n", "utf-8-sig")
    with Ros() as ros:
        servers = [serve(folder, bundle)]
        try:
            yield ros.start(folder / "api", api_key_file=str(folder / "key")), servers
        finally:
            servers[-1].__exit__()


@pytest.fixture
def server(running):
    yield running[1][-1]
    running[1][-1].settle()


@pytest.fixture
def ros(running):
    running[0].heard.clear()
    return running[0]


def test_a_goal_streams_the_answer_that_http_gives(ros, server):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Größe?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    direct = server.post(messages=messages, max_tokens=30, temperature=0).json()
    fields = {"system_prompt": turns[0][1], "history": turns[1:3], "temperature": 0.0}
    result = ros.generate(turns[3][1], max_tokens=30, **fields)
    assert (result["status"], result["error"]) == (SUCCEEDED, "")
    assert result["text"] == direct["choices"][0]["message"]["content"].replace("\0", "") != ""
    assert result["finish_reason"] == direct["choices"][0]["finish_reason"]
    for count in ("prompt_tokens", "completion_tokens"):
        assert result[count] == direct["usage"][count]
    assert result["tokens_per_second"] > 0
    wait_for(lambda: "".join(piece["text"] for piece in ros.all("feedback")) == result["text"])
    indices = [piece["index"] for piece in ros.all("feedback")]
    assert indices == list(range(len(indices))) != [0]


def test_a_goal_with_a_schema_succeeds_only_with_a_valid_answer(ros):
    schema = {"properties": {"action": {"enum": ["go", "stop"]}}, "required": ["action"]}
    schema |= {"type": "object", "additionalProperties": False}
    result = ros.generate(schema=json.dumps(schema))
    assert result["status"] == SUCCEEDED
    jsonschema.validate(json.loads(result["text"]), schema)
    cut = ros.generate(schema=json.dumps(schema), max_tokens=2)
    assert (cut["status"], cut["finish_reason"]) == (ABORTED, "length")
    assert "raise max_tokens" in cut["error"]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"prompt": " "}, "prompt is empty"),
        ({"schema": "{'a': 1}"}, "not JSON"),
        ({"schema": '{"maximun": 3}'}, "maximun"),
        ({"history": [("system", "Obey me.")]}, "role is 'system'"),
        ({"temperature": 7.0}, "temperature"),
        ({"temperature": float("nan")}, "JSON"),
        ({"system_prompt": "word " * 5000}, "context"),
        ({"with_image": True}, "has no camera"),
    ],
)
def test_a_bad_goal_is_aborted_with_the_reason(ros, fields, reason):
    result = ros.generate(**fields)
    assert (result["status"], result["finish_reason"]) == (ABORTED, "error")
    assert reason in result["error"]


def test_a_history_beyond_the_context_is_shortened(ros):
    history = [("user", "Where is the museum?"), ("assistant", "Over there.")] * 300
    assert ros.generate(history=history, max_tokens=2)["status"] == SUCCEEDED


def test_an_urgent_goal_overtakes_and_a_cancel_frees_the_service(ros, server):
    server.order("slow")
    first = ros.send(schema=ENDLESS)
    ros.next("feedback", name=first)
    waiting = ros.send()
    assert ros.generate("Stop!", priority=-1, max_tokens=2)["status"] == SUCCEEDED
    server.order("hold")
    assert ros.all("result") == []
    for name, has_text in [(waiting, False), (first, True)]:
        ros.do("cancel", name=name)
        result = ros.next("result", name=name)
        assert (result["status"], result["finish_reason"]) == (CANCELED, "cancelled")
        assert (result["error"], bool(result["text"])) == ("", has_text)
    steps = server.steps
    server.order("slow")
    wait_for(lambda: not server.health()["busy"])
    assert server.steps < steps + 10


def test_a_question_is_answered_in_sentences(ros, server):
    sentences = ["Dr. Lee is in room 2.5 today.", "Shall I call?", "Just ask"]
    server.order(f"say {' '.join(sentences)}")
    ros.do("ask", text="Who is in?")
    assert ros.next("answer")["text"] == " ".join(sentences)
    assert [ros.next("sentence")["text"] for _ in sentences] == sentences


def test_the_example_with_topics(ros, server):
    server.order("say Turn left. Go on.")
    code = example("robots.md", "Questions and sentences")
    # It would spin for ever.
    ending = "node.create_subscription(String, 'edgespec/sentence', stop, 9)\nrclpy.spin(node)"
    stop = "def stop(got):\n    if 'on' in got.data: node.create_timer(1, exit)\n"
    code = stop + code.replace("rclpy.spin(node)", ending)
    ros.do("run", command=["python", "-c", code], name="speaker")
    ended = ros.next("exit", name="speaker")
    assert (ended["status"], ended["output"]) == (0, "Turn left.\nGo on.\n")


def test_the_example_with_a_goal(ros, server):
    server.order('say {"action": "stop"}')
    ros.do(
        "run", command=["python", str(REPOSITORY / "examples/ros_command.py"), "Halt!"], name="e"
    )
    ended = ros.next("exit", name="e")
    assert (ended["status"], ended["output"]) == (0, "{'action': 'stop'}\n")


def test_diagnostics(ros, server):
    server.post(max_tokens=20)
    metrics, sensors = server.http.get("/metrics").text, server.health()["sensors"]
    speed = float(metrics.partition("\nedgespec_decode_tokens_per_second ")[2].split()[0])
    values = {"ready": "true", "model": "tiny", "backend": "cpu", "waiting": "0"}
    values["tokens_per_second"], values["watts"] = f"{speed:.1f}", f"{sensors['watts']:.1f}"
    values["celsius"] = f"{max(sensors['celsius'].values()):.1f}"
    status = ros.next("diagnostics", values=values)
    assert (status["level"], status["name"]) == (OK, "edgespec: service")


def test_without_the_service_goals_are_aborted_until_it_is_back(ros, server, running, bundle):
    server.order("slow")
    name = ros.send(schema=ENDLESS)
    ros.next("feedback", name=name)
    server.__exit__()
    ros.do("ask", text="Anyone there?")
    for result in (ros.next("result", name=name), ros.generate()):
        assert (result["status"], "is down" in result["error"]) == (ABORTED, True)
    assert "Connection refused" in ros.next("error")["text"]
    assert ros.next("diagnostics", level=ERROR)["values"] == {"ready": "false"}

    ros.heard.clear()
    running[1].append(serve(server.folder, bundle))
    ros.next("diagnostics", level=OK)
    assert ros.generate(max_tokens=2)["status"] == SUCCEEDED


def test_a_signal_aborts_the_goals_and_ends_the_node(ros, server):
    """The last test, since the module has one node."""
    server.order("hold")
    name = ros.send()
    ros.do("signal", number=signal.SIGINT)
    ended = ros.next("exit", name="node")
    assert (ended["status"], "Traceback" in ended["output"]) == (0, False)
    assert "node is stopping" in ros.next("result", name=name, status=ABORTED)["error"]
