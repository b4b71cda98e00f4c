"""Images that a request gives by their address. Only hosts that the operator lists are asked."""

import time
from collections.abc import Collection
from typing import Any

from edgespec.errors import ImageError, TooManyImagesError, first_line
from edgespec.images.prompt import MOST_IMAGES, image_of, image_parts
from edgespec.text.prompt import Prompt

#: Of all the downloads of one request.
MOST_FETCHED_BYTES, _FETCH_TIMEOUT_S = 16 << 20, 10.0


def fetch_images(prompt: Prompt, hosts: Collection[str]) -> None:
    """Puts the files in place of their addresses. A host may have a port, as in `camera:8080`."""
    parts: list[Any] = [part for part in image_parts(prompt) if _is_address(image_of(part)[0])]
    if len(parts) > MOST_IMAGES:
        raise TooManyImagesError(
            f"The prompt has {len(parts)} addresses of images, and the limit is {MOST_IMAGES}; "
            "leave out the oldest."
        )
    deadline, left = time.monotonic() + _FETCH_TIMEOUT_S, MOST_FETCHED_BYTES
    for part in parts:
        address, detail = image_of(part)
        data = _fetch(str(address), hosts, deadline, left)
        part["image_url"], left = {"url": data, "detail": detail}, left - len(data)


def _is_address(given: object) -> bool:
    return isinstance(given, str) and given[:8].lower().startswith(("http://", "https://"))


def _fetch(address: str, hosts: Collection[str], deadline: float, most_bytes: int) -> bytes:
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
        data, timeout = bytearray(), max(deadline - time.monotonic(), 0.001)
        # Redirects are not followed, and compression is not undone, so neither evades a limit.
        headers = {"Accept-Encoding": "identity"}
        with httpx.stream(
            "GET", url, headers=headers, timeout=timeout, trust_env=False
        ) as response:
            if response.status_code != 200:
                raise ImageError(
                    f"{host} answered {response.status_code} for an image; give its final address."
                )
            for piece in response.iter_raw():
                data += piece
                if len(data) > most_bytes or time.monotonic() > deadline:
                    raise ImageError(
                        f"The images from {host} take over {MOST_FETCHED_BYTES} bytes or "
                        f"{_FETCH_TIMEOUT_S:.0f} s; give the address of a small still picture."
                    )
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise ImageError(
            f"An image cannot be fetched ({first_line(error)}); check its address."
        ) from error
    return bytes(data)
