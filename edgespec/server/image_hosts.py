"""Images that a request gives by their address. Only hosts that the operator lists are asked."""

import asyncio
import base64
import functools
import time
from collections.abc import Collection
from typing import Any

from edgespec.errors import ImageError, first_line
from edgespec.images.prompt import LateFile, image_of, image_parts
from edgespec.server.places import Hold
from edgespec.text.prompt import Prompt

#: Of all the downloads of one request.
MOST_FETCHED_BYTES, _FETCH_TIMEOUT_S = 16 << 20, 10.0


def allow_fetching(prompt: Prompt, hosts: Collection[str], hold: Hold) -> None:
    """An image is fetched when it is opened, so not if its turn is truncated away first.

    Its part then holds a data URL, since a camera's address gives another picture next time.
    A host may have a port, as in `camera:8080`.
    """
    seconds_left, bytes_left = _FETCH_TIMEOUT_S, MOST_FETCHED_BYTES

    def fetch(address: str, image: dict[str, object]) -> bytes:
        nonlocal seconds_left, bytes_left
        deadline = time.monotonic() + seconds_left
        try:
            # httpx's own limits are for each read, so a trickle would never meet them.
            data = asyncio.run(asyncio.wait_for(_fetch(address, hosts, bytes_left), seconds_left))
        except asyncio.TimeoutError as error:
            raise ImageError(
                f"The images take over {_FETCH_TIMEOUT_S:.0f} s to fetch; check their hosts, and "
                "give the address of a small still picture."
            ) from error
        seconds_left, bytes_left = deadline - time.monotonic(), bytes_left - len(data)
        url = f"data:;base64,{base64.b64encode(data).decode()}"
        hold(len(url))
        image["url"] = url
        return data

    parts: list[Any] = image_parts(prompt)
    for part in parts:
        address, detail = image_of(part)
        if _is_address(address):
            part["image_url"] = image = {"detail": detail}
            image["url"] = LateFile(functools.partial(fetch, str(address), image))


def _is_address(given: object) -> bool:
    return isinstance(given, str) and given[:8].lower().startswith(("http://", "https://"))


async def _fetch(address: str, hosts: Collection[str], most_bytes: int) -> bytes:
    # Most servers never get here, and need not pay for the import.
    import httpx

    try:
        url = httpx.URL(address)
        # Without a port, a host stands only for its usual one, and not for its other services.
        host, usual = url.netloc.decode(), 443 if url.scheme == "https" else 80
        if host not in hosts and f"{host}:{usual}" not in hosts:
            raise ImageError(
                f"The server fetches no image from {host:.100}; send it as a data URL, or list "
                "that host in the configuration's image_hosts."
            )
        data = bytearray()
        # Redirects are not followed, and compression is not undone, so neither evades a limit.
        headers = {"Accept-Encoding": "identity"}
        async with (
            httpx.AsyncClient(headers=headers, timeout=None, trust_env=False) as client,
            client.stream("GET", url) as response,
        ):
            if response.status_code != 200:
                raise ImageError(
                    f"{host} answered {response.status_code} for an image; give its final address."
                )
            async for piece in response.aiter_raw():
                data += piece
                if len(data) > most_bytes:
                    raise ImageError(
                        f"The images from {host} take over {MOST_FETCHED_BYTES} bytes; "
                        "give the address of a small still picture."
                    )
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise ImageError(
            f"An image cannot be fetched ({first_line(error)}); check its address."
        ) from error
    return bytes(data)
