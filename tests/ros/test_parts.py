"""The parts of the node that need no rclpy."""

import socket
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest
import yaml

from edgespec_ros.client import Call, Service
from edgespec_ros.errors import NodeError
from edgespec_ros.health import read_health
from edgespec_ros.history import History
from edgespec_ros.parameters import Parameters
from edgespec_ros.requests import Request
from tests.support.chat_stand_in import ChatStandIn
from tests.support.server import Server
from tests.support.targets import REPOSITORY

PACKAGE = REPOSITORY / "ros2/edgespec_ros"


def ask(service, timeout_s=60, prompt="Hello"):
    request = Request(prompt, max_tokens=3)
    return Call(service).run(lambda: request.body(Parameters(), None), print, timeout_s)


def test_over_tcp_with_and_without_the_key(bundle, tmp_path):
    with Server(tmp_path, bundle, "--drafter=none", env={"EDGESPEC_API_KEY": "key"}) as server:
        right, wrong = Service(f"{server.url}/v1/", "key"), Service(server.url)
        assert ask(right).completion_tokens == 3
        health = read_health(right)
        assert (health.level, health.values["ready"]) == ("OK", "true")
        assert "API key is missing" in ask(wrong).error
        assert read_health(wrong).level == "ERROR"
        assert "body has over" in ask(right, prompt="a" * 20_000_000).error
    assert "is down (Connection refused)" in ask(right).error


@pytest.mark.parametrize(
    ("last_word", "reason"),
    [(None, "is down"), ("<html>", "does not answer as edgespec"), ("[]", "does not answer as")],
)
def test_a_broken_stream_keeps_its_text_and_is_an_error(tmp_path, last_word, reason):
    with ChatStandIn(tmp_path / "api") as stand_in, ThreadPoolExecutor() as pool:
        answer = pool.submit(ask, Service(stand_in.server_address))
        (request := stand_in.next()).say("Ha\0lf")
        if last_word:
            request.write(last_word)
        request.hang_up()
        assert (answer.result().text, reason in answer.result().error) == ("Half", True)


def test_a_silent_service_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        answer = ask(Service(f"http://127.0.0.1:{silent.getsockname()[1]}"), timeout_s=0.1)
    assert "silent for up to 0.1 s" in answer.error


@pytest.mark.parametrize("address", ["", "localhost:8000", "https://a", "http://a:b", "http://a/x"])
def test_a_bad_address(address):
    with pytest.raises(NodeError, match="give http://HOST:PORT"):
        Service(address)


@pytest.mark.parametrize(
    "values",
    [
        {"max_tokens": True},
        {"max_tokens": -1},
        {"temperature": float("nan")},
        {"system_prompt": None},
        {"image_detail": "best"},
        {"image_topic": "a", "compressed_image_topic": "b"},
    ],
)
def test_a_bad_parameter_is_named(values):
    with pytest.raises(NodeError, match=next(iter(values))):
        Parameters().changed(values)


def test_the_key_file(tmp_path):
    parameters = Parameters(api_key_file=str(tmp_path / "key"))
    with pytest.raises(NodeError, match="No such file"):
        parameters.api_key()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "key").write_text("secret\r\n", encoding)
        assert parameters.api_key() == "secret"
    (tmp_path / "key").write_text("secret\nHost: elsewhere")
    with pytest.raises(NodeError, match="one line"):
        parameters.api_key()


def test_the_launch_file_starts_the_node_with_its_defaults():
    launch = ElementTree.parse(PACKAGE / "launch/edgespec.launch.xml")
    assert (PACKAGE / "scripts" / launch.find("node").get("exec")).exists()
    config = launch.find("arg").get("default").replace("$(find-pkg-share edgespec_ros)", ".")
    values = yaml.safe_load((PACKAGE / config).read_text())["/**"]["ros__parameters"]
    assert values == vars(Parameters())


def test_an_endless_chat_stays_bounded_and_seldom_changes_its_start():
    history, starts = History(), set()
    for number in range(600):
        history.add(f"Question {number}", "word " * 100)
        turns = history.recall(600)
        assert (turns[0][0], turns[-2][1]) == ("user", f"Question {number}")
        assert len(turns) < 400
        starts.add(turns[0])
    assert len(starts) < 8
