"""Images over HTTP, with OpenAI's client and on the page."""

import contextlib
import functools
import http.server
import runpy
import threading
import time

import numpy as np
import openai
import pytest
from PIL import Image

import edgespec
from edgespec.errors import ImageError
from edgespec.server import image_hosts
from edgespec.server.admission import MOST_BODY_BYTES, MOST_BODY_BYTES_WITH_IMAGES
from edgespec.server.image_hosts import MOST_FETCHED_BYTES
from edgespec.server.settings import read_settings
from tests.server.test_page import Page, browser  # noqa: F401
from tests.support.pictures import asking, data_url, header_only, noise, saved, url_part
from tests.support.server import Server, wait_for
from tests.support.targets import REPOSITORY

PICTURE, QUESTION = noise(), "What is this?"


class Camera(http.server.ThreadingHTTPServer):
    """A web camera on this machine, which notes what it is asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            if self.path.startswith("/slow"):
                self.trickle(b"\r\n" if self.path == "/slow-body" else b"Padding: ")
                return
            self.send_response({"/moved": 302, "/missing": 404}.get(self.path, 200))
            self.send_header("Location", "/frame")
            self.end_headers()
            padding = {"/film": MOST_FETCHED_BYTES, "/large": 13 << 20}.get(self.path, 0)
            self.wfile.write(saved(PICTURE) + bytes(padding))

        def trickle(self, start):
            with contextlib.suppress(ConnectionError):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n" + start)
                for _ in range(1000):
                    self.wfile.write(b"a")
                    time.sleep(0.02)
                self.server.asked.append("to the end")

        def log_message(self, *_):
            pass

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.asked, self.host = [], f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@pytest.fixture(scope="module")
def camera():
    with Camera() as started:
        yield started


@pytest.fixture(scope="module")
def server(seeing_bundle, camera, tmp_path_factory):
    flags = f"--image-host={camera.host}", "--image-detail=low"
    with Server(tmp_path_factory.mktemp("server"), seeing_bundle, *flags) as started:
        yield started


@pytest.fixture(scope="module")
def expected(seeing_bundle):
    with edgespec.load(seeing_bundle, record=False) as model:
        return model.generate(QUESTION, images=[PICTURE], max_tokens=20, image_detail="low")


def refusal(server, *parts):
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat(asking(QUESTION, *parts))
    return f"{caught.value.code}: {caught.value.body['message']}"


def test_chat_responses_and_tokenize_take_data_urls(server, expected):
    messages = asking(QUESTION, url_part(PICTURE))
    answer = server.chat(messages)
    assert answer.choices[0].message.content == expected.text
    assert answer.usage.prompt_tokens == expected.prompt_tokens
    streamed = (
        event.choices[0].delta.content or "" for event in server.chat(messages, stream=True)
    )
    assert "".join(streamed) == expected.text
    assert (
        server.http.post("/tokenize", json={"messages": messages}).json()["count"]
        == expected.prompt_tokens
    )
    finer = server.chat(asking(QUESTION, url_part(PICTURE, detail="high")))
    assert finer.usage.prompt_tokens > expected.prompt_tokens + 8 * 9

    image = {"type": "input_image", "image_url": data_url(PICTURE), "detail": "auto"}
    asked = [{"role": "user", "content": [image, {"type": "input_text", "text": QUESTION}]}]
    first = server.client.responses.create(model="any", input=asked, max_output_tokens=20)
    assert first.output_text == expected.text
    second = server.client.responses.create(
        model="any", input="And?", previous_response_id=first.id, max_output_tokens=2
    )
    assert second.usage.input_tokens_details.cached_tokens > 5 * 9


def test_the_camera_example_gives_a_validated_command(server):
    example = runpy.run_path(str(REPOSITORY / "examples/camera_command.py"))
    command = example["decide"](server.client, saved(PICTURE, "JPEG"))
    assert isinstance(command.item, example["Sight"])
    assert (command.bin == "left") == (command.item.colour == "red")


def test_bad_images_are_a_400_that_says_why(server, tmp_path):
    PICTURE.save(path := tmp_path / "private.png")
    for part, message in [
        (url_part(saved(PICTURE)[:-60]), "invalid_image: Image 1 is damaged"),
        (url_part(header_only(9000, 9000)), "9000x9000 pixels, and the limit is 64,000,000"),
        (url_part(str(path)), "neither paths nor addresses"),
        (url_part(path.as_uri()), "neither paths nor addresses"),
        ({"type": "image", "path": str(path)}, "invalid_value"),
        (url_part(PICTURE, detail="max"), "detail is not valid"),
    ]:
        assert message in refusal(server, part)
    assert "too_many_images: The prompt has 33" in refusal(server, *[url_part(PICTURE)] * 33)


def test_a_phones_photograph_fits_the_body(server):
    pixels = np.random.default_rng(0).integers(0, 256, (1100, 1100, 3), np.uint8)
    url = data_url(saved(Image.fromarray(pixels), "BMP"))
    assert len(url) > MOST_BODY_BYTES
    assert server.chat(asking(QUESTION, url_part(url))).usage.completion_tokens
    too_large = b" " * (MOST_BODY_BYTES_WITH_IMAGES + 1)
    assert server.http.post("/v1/chat/completions", content=too_large).status_code == 413


def test_only_listed_hosts_are_asked(server, camera, expected):
    camera.asked.clear()
    answer = server.chat(asking(QUESTION, url_part(f"http://{camera.host}/frame")), n=2)
    assert [choice.message.content for choice in answer.choices] == [expected.text] * 2
    for path, message in [("moved", "answered 302"), ("missing", "answered 404"), ("film", "over")]:
        assert message in refusal(server, url_part(f"http://{camera.host}/{path}"))
    assert camera.asked == ["/frame", "/moved", "/missing", "/film"]
    with Camera() as other:
        for address in (other.host, f"{camera.host}@{other.host}"):
            assert "image_hosts" in refusal(server, url_part(f"http://{address}/frame"))
        assert other.asked == []


@pytest.mark.parametrize("path", ["/slow-headers", "/slow-body"])
def test_a_host_that_trickles_is_left_at_the_limit(camera, monkeypatch, path):
    monkeypatch.setattr(image_hosts, "_FETCH_TIMEOUT_S", 1.0)
    camera.asked.clear()
    part = url_part(f"http://{camera.host}{path}")
    image_hosts.allow_fetching([{"role": "user", "content": [part]}], [camera.host], print)
    with pytest.raises(ImageError, match="over 1 s"):
        part["image_url"]["url"].read()
    assert "to the end" not in camera.asked


def test_a_long_chat_fetches_only_its_latest_frames_and_each_once(server, camera):
    def chat(picture):
        turns = (asking(QUESTION, url_part(picture(turn))) for turn in range(50))
        messages = [m for turn in turns for m in (*turn, {"role": "assistant", "content": "Art."})]
        return server.chat(messages[:-1], n=2, extra_body={"truncation": "auto"})

    camera.asked.clear()
    fetched, sent = chat(lambda turn: f"http://{camera.host}/{turn}"), chat(lambda _: PICTURE)
    assert fetched.choices == sent.choices
    dropped = fetched.edgespec["dropped_messages"] // 2
    frames = sorted(int(path[1:]) for path in camera.asked)
    assert 0 < frames[0] <= dropped < 49
    assert frames == list(range(frames[0], 50))


def test_a_stored_response_keeps_the_frame_that_it_saw(server, camera):
    def second_answer(url):
        image = {"type": "input_image", "image_url": url}
        asked = [{"role": "user", "content": [image]}]
        create = functools.partial(server.client.responses.create, model="a", max_output_tokens=9)
        first = create(input=asked, instructions="Look.")
        second = create(input="And?", previous_response_id=first.id)
        return second.usage.input_tokens, second.output_text

    camera.asked.clear()
    assert second_answer(f"http://{camera.host}/frame") == second_answer(data_url(PICTURE))
    assert camera.asked == ["/frame"]


def test_fetched_images_and_restored_chats_count_while_they_wait(server, camera):
    address = f"http://{camera.host}/large"
    messages = asking(QUESTION, url_part(address))
    asked = [{"role": "user", "content": [{"type": "input_image", "image_url": address}]}]
    first = server.client.responses.create(model="any", input=asked, max_output_tokens=1)
    again = {"input": "And?", "previous_response_id": first.id, "max_output_tokens": 1}
    server.order("hold")
    try:
        with server.ask_and_wait(messages=messages), server.ask_and_wait(messages=messages):
            server.wait_for_requests(waiting=1, busy=True)
            for route, body in [
                ("/v1/chat/completions", {"messages": messages}),
                ("/v1/responses", again),
                ("/tokenize", {"messages": messages}),
            ]:
                refused = server.http.post(route, json=body)
                assert (refused.status_code, "large requests" in refused.text) == (429, True)
            assert server.http.post(
                "/tokenize", json={"messages": messages, "priority": -1}
            ).is_success
    finally:
        server.order("")
    wait_for(lambda: server.http.post("/v1/responses", json=again).is_success)


def test_a_response_sees_a_tools_picture_as_a_chat_does(server):
    call = {"call_id": "a", "name": "look", "arguments": "{}"}
    image = {"type": "input_image", "image_url": data_url(PICTURE)}
    items = [{"role": "user", "content": QUESTION}, {"type": "function_call"} | call]

    def tokens(*parts):
        result = {"type": "function_call_output", "call_id": "a", "output": parts}
        asked = {"model": "any", "input": [*items, result], "max_output_tokens": 1}
        return server.client.responses.create(**asked).usage.input_tokens

    assert tokens(image) > tokens() + 5 * 9
    for part, words in [
        ({"type": "input_image", "file_id": "file-1"}, "keeps no files"),
        (image | {"detail": "max"}, r"input\..*detail"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            tokens(part)


def test_no_host_is_listed_by_default_and_a_listed_one_is_checked():
    assert read_settings(None, {}, {}).image_hosts == []
    listed = read_settings(None, {"EDGESPEC_IMAGE_HOSTS": "cam.local, [::1]:81"}, {})
    assert listed.image_hosts == ["cam.local", "[::1]:81"]
    for wrong in ("*", "http://cam.local"):
        with pytest.raises(edgespec.OptionError, match="with no scheme"):
            read_settings(None, {}, {"image_hosts": [wrong]})


def test_the_page_sends_pictures_upright_and_small(browser, server, tmp_path):  # noqa: F811
    turned = Image.Exif()
    turned[274] = 6
    noise(size=(2048, 1024)).save(photo := tmp_path / "photo.jpg", exif=turned)
    (text := tmp_path / "notes.png").write_text("no picture")
    page = Page(browser, server.url)
    wait_for(page["attach"].is_displayed)
    page["files"].send_keys(f"{text}\n{photo}\n{photo}")
    wait_for(lambda: page.run("return $('attached').children.length") == 2)
    page.run("$('attached').firstChild.click()")
    assert "notes.png is no picture" in page.text(".error")
    page.ask(QUESTION)
    wait_for(lambda: page.history)
    assert [part["type"] for part in page.history[0]] == ["image_url", "text"]
    browser.refresh()
    size = "const i = document.querySelector('.user img'); return [i.naturalWidth, i.naturalHeight]"
    wait_for(lambda: page.run(size) == [512, 1024])
    assert page.text(".user") == QUESTION
