"""The node's logic without rclpy, with a stand-in for the service that shows each request."""

import queue

import pytest

from edgespec_ros.calls import Calls
from edgespec_ros.camera import Camera
from edgespec_ros.client import Service
from edgespec_ros.conversation import Conversation
from edgespec_ros.parameters import Parameters
from edgespec_ros.requests import Request
from tests.support.chat_stand_in import ChatStandIn


class Robot:
    def __init__(self, service, topic="", **parameters):
        self.service, self.heard, self.decoded = service, queue.SimpleQueue(), []
        self.camera = Camera(topic, "Image", self._decode)
        self.calls = Calls(Service(service.server_address), self.camera, Parameters(**parameters))
        self.chat = Conversation(self.calls, lambda *pair: self.heard.put(pair))

    def _decode(self, data):
        self.decoded.append(data)
        return data.decode()

    def ask(self, text):
        self.chat.ask(text)
        return self.service.next()

    def start(self, with_image=False, **fields):
        return self.calls.start(Request("Go", **fields), with_image, self.heard.put, self.heard.put)

    def next(self):
        return self.heard.get(timeout=60)

    def set(self, **values):
        self.calls.parameters = self.calls.parameters.changed(values)


@pytest.fixture
def service(tmp_path):
    with ChatStandIn(tmp_path / "api") as stand_in:
        yield stand_in


def test_a_chat(service):
    robot = Robot(service, system_prompt="Be brief.", question_priority=5)
    first = robot.ask("One?")
    assert (first.body["priority"], first.body["truncation"]) == (5, "auto")
    first.say("Hm. Well.", kind="reasoning_content")
    first.say("It is open. It clo")
    assert robot.next() == ("sentence", "It is open.")

    # An interruption keeps what was said, and says nothing more of it.
    second = robot.ask("Two?")
    assert first.is_left()
    first.end("ses at five.")
    chat = [("system", "Be brief."), ("user", "One?"), ("assistant", "It is open.")]
    assert second.turns == [*chat, ("user", "Two?")]
    second.end("Yes.")
    assert (robot.next(), robot.next()) == (("sentence", "Yes."), ("answer", "Yes."))

    third = robot.ask("Three?")
    third.say("Half a sent")
    third.write('{"error": {"message": "The model failed."}}')
    assert robot.next() == ("error", "The model failed.")
    fourth = robot.ask("Four?")
    assert fourth.turns == [*chat, ("user", "Two?"), ("assistant", "Yes."), ("user", "Four?")]
    robot.chat.reset()
    assert fourth.is_left()
    fifth = robot.ask("Five?")
    assert fifth.turns == [chat[0], ("user", "Five?")]
    robot.chat.ask("")
    assert fifth.is_left()

    robot.set(forget_after_s=0)
    robot.ask("Six?").end("No.")
    assert (robot.next(), robot.next()) == (("sentence", "No."), ("answer", "No."))
    assert robot.ask("Seven?").turns == [chat[0], ("user", "Seven?")]


def test_only_the_newest_frame_is_decoded_and_sent(service):
    robot = Robot(service, "camera", image_max_age_s=600.0)
    robot.chat.ask("What is this?")
    assert "No Image has come on camera" in robot.next()[1]
    robot.camera.keep(b"old")
    robot.camera.keep(b"new")
    robot.ask("What is this?").end()
    assert robot.next() == ("answer", "")
    earlier, _, (_, (image, _)) = robot.ask("And now?").turns
    assert (earlier, image["image_url"]["url"]) == (("user", "What is this?"), "new")
    assert robot.decoded == [b"new"]
    robot.calls.parameters = Parameters(image_max_age_s=0.0)
    robot.start(with_image=True)
    assert "s old; check the camera" in robot.next().error


def test_goals_do_not_wait_for_each_other_and_a_cancel_keeps_the_text(service):
    robot = Robot(service)
    story = robot.start()
    (telling := service.next()).say("Once")
    assert robot.next() == "Once"
    robot.start(priority=-1, schema='{"type": "null"}')
    urgent = service.next()
    assert urgent.body["priority"] == -1
    assert urgent.body["response_format"]["json_schema"]["schema"] == {"type": "null"}
    urgent.say("nu", "length")
    urgent.write("[DONE]")
    assert (robot.next(), "cut off" in robot.next().error) == ("nu", True)
    story.stop()
    answer = robot.next()
    assert (answer.text, answer.finish_reason, answer.error) == ("Once", "cancelled", "")
    assert telling.is_left()


def test_a_goal_fails_while_the_service_is_down_and_succeeds_when_it_is_back(tmp_path):
    with ChatStandIn(tmp_path / "api") as service:
        robot = Robot(service)
    robot.start()
    assert "is down (Connection refused)" in robot.next().error
    (tmp_path / "api").unlink()
    with ChatStandIn(tmp_path / "api") as service:
        robot.start()
        service.next().end()
        assert robot.next().finish_reason == "stop"
