"""Who may ask: the API key, and what keeps other sites' pages out of a visitor's browser."""

import hmac
import ipaddress
import socket
import urllib.parse

from starlette.datastructures import Headers

from edgespec.server.refusals import ApiError
from edgespec.server.settings import Settings

# The page holds nothing secret, and a health probe has no key.
_OPEN_PATHS = ("/", "/health")


class Access:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        own = socket.gethostname().lower()
        self._names = {"localhost", own, f"{own}.local", settings.host.lower()}
        self._names |= {_host_name(o.partition("://")[2]) for o in settings.allow_origins}

    def check_origin(self, headers: Headers) -> None:
        settings, host, origin = self._settings, headers.get("host", ""), headers.get("origin")
        if "*" in settings.allow_origins:
            return
        if origin and origin not in (f"http://{host}", f"https://{host}", *settings.allow_origins):
            raise ApiError(
                403,
                "origin_not_allowed",
                "A page from another origin may not use this server; add it to allow_origins.",
            )
        # A site can point its own name at this machine, and its pages are then of our origin.
        if not (settings.api_key or settings.socket or self._is_own(_host_name(host))):
            raise ApiError(
                403,
                "host_not_allowed",
                "This server does not know itself by that name; use its address, add the name's "
                "origin to allow_origins, or set api_key.",
            )

    def check_key(self, path: str, headers: Headers) -> None:
        if not self._settings.api_key or path in _OPEN_PATHS:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(key.strip().encode(), self._settings.api_key.encode())
        if not is_right or scheme.lower() != "bearer":
            raise ApiError(
                401,
                "invalid_api_key",
                "The API key is missing or wrong; send it as `Authorization: Bearer KEY`.",
            )

    def _is_own(self, name: str) -> bool:
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self._names or not name or name.endswith(".localhost")
        return True


def _host_name(host: str) -> str:
    try:
        return urllib.parse.urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return host
