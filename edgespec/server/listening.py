"""The listening socket."""

import contextlib
import errno
import socket
from collections.abc import Iterator
from pathlib import Path

from edgespec.errors import EdgespecError, OptionError, ResourceError
from edgespec.server.settings import Settings


@contextlib.contextmanager
def listening(settings: Settings) -> Iterator[tuple[socket.socket, str]]:
    """Yields the socket, and its address for people."""
    try:
        listener = _unix(Path(settings.socket)) if settings.socket else _tcp(settings)
    except (OSError, UnicodeError) as error:
        raise _explanation(settings, error) from error
    with listener:
        if not settings.socket:
            host, port = listener.getsockname()[:2]
            yield listener, f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            return
        try:
            yield listener, settings.socket
        finally:
            Path(settings.socket).unlink(missing_ok=True)


def _tcp(settings: Settings) -> socket.socket:
    choices = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
    # With the protocol named, asyncio turns off the delay that would hold tokens back.
    family, kind, protocol, _, address = min(choices, key=lambda choice: choice[0])
    listener = socket.socket(family, kind, protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(address)
    listener.listen()
    return listener


def _unix(path: Path) -> socket.socket:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()  # a killed server left it
    elif path.exists():
        raise FileExistsError(errno.EEXIST, "it is another kind of file")
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(0o660)
    listener.listen()
    return listener


def _explanation(settings: Settings, error: Exception) -> EdgespecError:
    place = settings.socket or f"{settings.host}:{settings.port}"
    keys = "socket (--socket)" if settings.socket else "host (--host) or port (--port)"
    # The other program may end, and the network may come up, so those are worth a restart.
    may_pass = getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EADDRNOTAVAIL)
    reason = getattr(error, "strerror", None) or error
    return (ResourceError if may_pass else OptionError)(
        f"Cannot listen on {place} ({reason}); choose another {keys}."
    )
