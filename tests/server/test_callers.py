"""Who counts as one caller."""

import contextlib
import os
import socket
from types import SimpleNamespace

import httpx
import pytest

from edgespec.server.peers import Peer
from tests.support import checkpoints

ROUTES = ["/v1/chat/completions", "/v1/completions"]


def cached(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def said(text, route=ROUTES[0]):
    return (
        {"messages": [{"role": "user", "content": text}]} if "chat" in route else {"prompt": text}
    )


@pytest.mark.parametrize("route", ROUTES)
def test_a_door_code_cannot_be_guessed_digit_by_digit(server, route):
    def ask(code):
        return cached(server.post(route, max_tokens=1, **said(f"My door code is {code}", route)))

    ask("4831")
    assert len({ask(guess) for guess in ["9", "4", "48", "483"]}) == 1


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key", "cache_salt"])
def test_callers_with_different_labels_share_no_prompt(server, route, field):
    prompt = said(checkpoints.TEXT[:400], route)
    counts = [cached(server.post(route, **prompt, **{field: route + name})) for name in "aba"]
    assert counts[0] == counts[1] == 0 < counts[2]


def test_an_address_is_one_caller_over_all_its_connections(server):
    def ask(address):
        transport = httpx.HTTPTransport(local_address=address)
        with httpx.Client(base_url=server.url, transport=transport, trust_env=False) as client:
            return cached(client.post(ROUTES[0], json=said("Who?") | {"max_tokens": 1}))

    counts = [ask(address) for address in ["127.0.0.2", "127.0.0.3", "127.0.0.2"]]
    assert counts[0] == counts[1] == 0 < counts[2]


def test_the_next_turn_of_a_chat_reuses_the_last_answer(server):
    server.order("say It opens at nine.")
    messages = [{"role": "user", "content": "When does it open?"}]
    first = server.chat(messages, user="visitor", max_tokens=40)
    messages += [first.choices[0].message, {"role": "user", "content": "Why?"}]
    second = server.chat(messages, user="visitor", max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@contextlib.contextmanager
def as_user(number):
    os.seteuid(number)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
@pytest.mark.parametrize("kind", ["unix", "ipv4", "ipv6", "ipv4 from an ipv6 socket"])
def test_unix_users_are_different_callers(kind):
    family, address = {
        "unix": (socket.AF_UNIX, f"\0edgespec-test-{os.getpid()}"),
        "ipv6": (socket.AF_INET6, ("::1", 0)),
    }.get(kind, (socket.AF_INET, ("127.0.0.1", 0)))
    try:
        listener = socket.create_server(address, family=family)
    except OSError:
        pytest.skip(f"this machine has no {kind}")
    address = listener.getsockname()
    if "from" in kind:
        family, address = socket.AF_INET6, ("::ffff:127.0.0.1", address[1])

    def name_of(user):
        with as_user(user):
            client = socket.socket(family)
            client.connect(address)
        with client, listener.accept()[0] as own:
            facts = {"socket": own, "peername": own.getpeername(), "sockname": own.getsockname()}
            return Peer(SimpleNamespace(get_extra_info=facts.get)).caller([])

    with listener:
        assert name_of(1001) == name_of(1001) != name_of(1002)
