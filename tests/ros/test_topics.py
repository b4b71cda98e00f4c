"""The chat and the camera on their topics, under a real rclpy."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from edgespec_export import export_bundle
from tests.support import vision
from tests.support.chat_stand_in import ChatStandIn
from tests.support.pictures import asking, url_part
from tests.support.ros import ABORTED, Ros
from tests.support.server import Server, wait_for

pytestmark = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with ChatStandIn(tmp_path_factory.mktemp("ros") / "api") as stand_in:
        yield stand_in


def picture_in(request):
    image, text = request.turns[-1][1]
    assert text["type"] == "text"
    data = base64.b64decode(image["image_url"]["url"].partition(";base64,")[2])
    return np.asarray(Image.open(io.BytesIO(data)))


def show(ros, data, **fields):
    ros.do("show", data=base64.b64encode(data).decode(), **fields)


def test_a_chat(service):
    def ask(text):
        ros.do("ask", text=text)
        return service.next()

    with Ros() as ros:
        ros.start(
            service.server_address, system_prompt="Be brief.", question_priority=5, temperature=0
        )
        first = ask("One?")
        assert (first.body["priority"], first.body["temperature"]) == (5, 0)
        first.say("It is open. It clo")
        assert ros.next("sentence")["text"] == "It is open."
        first.end("ses at five.")
        assert ros.next("answer")["text"] == "It is open. It closes at five."
        second = ask("Two?")
        assert len(second.turns) == 4
        ros.do("reset")
        assert second.is_left()

        assert "give a number" in ros.set("temperature", "hot")["reason"]
        assert not ros.set("address", "/elsewhere")["successful"]
        assert ros.set("system_prompt", "")["successful"]
        assert ask("Three?").turns == [("user", "Three?")]


def test_a_question_gets_the_newest_frame(service):
    frames = np.random.default_rng(0).integers(0, 256, (3, 5, 7, 3), np.uint8)
    with Ros() as ros:
        ros.start(service.server_address, image_topic="camera/raw", image_max_age_s=600)
        ros.do("ask", text="What is this?")
        assert "No Image has come on camera/raw" in ros.next("error")["text"]
        for frame in frames:
            padded = np.pad(frame[..., ::-1].reshape(5, 21), [(0, 0), (0, 3)])
            show(ros, padded.tobytes(), encoding="bgr8", width=7, height=5, step=24)
        # Frames and questions travel apart. The reply shows that the node has had time for them.
        assert ros.set("image_detail", "low")["successful"]

        def sees_the_last():
            ros.do("ask", text="What is this?")
            (request := service.next()).end("Noise.")
            ros.next("answer")
            return np.array_equal(picture_in(request), frames[-1]) and request

        assert wait_for(sees_the_last).turns[-1][1][0]["image_url"]["detail"] == "low"
        ros.do("ask", text="And now?")
        assert service.next().turns[0] == ("user", "What is this?")
        ros.send("Stop!")
        assert service.next().turns == [("user", "Stop!")]
        ros.send("Look!", with_image=True)
        assert np.array_equal(picture_in(service.next()), frames[-1])

        ros.set("image_max_age_s", 0.01)
        stale = ros.generate(with_image=True)
        assert (stale["status"], "s old; check the camera" in stale["error"]) == (ABORTED, True)


def test_a_vision_model_answers_a_padded_frame_as_it_answers_the_picture(tmp_path):
    vision.FAMILIES["idefics3"]().save(tmp_path / "checkpoint")
    export_bundle(str(tmp_path / "checkpoint"), tmp_path / "bundle", "fp32")
    pixels = np.random.default_rng(0).integers(0, 256, (30, 41, 3), np.uint8)
    rows = np.pad(pixels[..., ::-1].reshape(30, 123), [(0, 0), (0, 5)])
    flags = "--socket", tmp_path / "api", "--drafter=none"
    with Ros() as ros, Server(tmp_path, tmp_path / "bundle", *flags) as server:
        ros.start(tmp_path / "api", image_topic="camera/raw", image_max_age_s=600)

        def over_http(array):
            messages = asking("What is this?", url_part(Image.fromarray(array)))
            answer = server.post(messages=messages, max_tokens=20, temperature=0).json()
            return answer["choices"][0]["message"]["content"].replace("\0", "")

        def over_ros():
            show(ros, rows.tobytes(), encoding="bgr8", width=41, height=30, step=128)
            result = ros.generate("What is this?", with_image=True, max_tokens=20, temperature=0.0)
            return "No Image has come" not in result["error"] and result

        result = wait_for(over_ros)
        assert result["error"] == ""
        assert result["text"] == over_http(pixels) != over_http(pixels[..., ::-1])


def test_a_compressed_topic(service):
    Image.effect_noise((64, 48), 50).save(jpeg := io.BytesIO(), "JPEG")
    with Ros() as ros:
        ros.start(
            service.server_address, compressed_image_topic="camera/compressed", image_max_age_s=600
        )
        for _ in range(3):
            show(ros, jpeg.getvalue(), format="mono8; jpeg compressed ")
            ros.next("diagnostics")
        ros.do("ask", text="What is this?")
        assert np.array_equal(picture_in(service.next()), np.asarray(Image.open(jpeg)))


@pytest.mark.parametrize(
    ("name", "value"),
    [("address", "localhost:8000"), ("max_tokens", -7), ("image_topic", "a camera")],
)
def test_a_bad_parameter_ends_the_node_with_its_reason(name, value):
    with Ros() as ros:
        ros.launch(**{name: value})
        ended = ros.next("exit")
    assert (ended["status"], "Traceback" in ended["output"]) == (2, False)
    assert str(value) in ended["output"]
