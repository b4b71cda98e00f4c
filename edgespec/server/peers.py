"""Who is at the other end of a connection."""

import contextlib
import functools
import hashlib
import ipaddress
import json
import socket
import struct
import sys
from asyncio import BaseTransport
from collections.abc import Sequence
from pathlib import Path

from edgespec.decoding.caller import PASSING

#: With this label, a request leaves the callers' drafters and lessons as they are.
HEALTH_CHECK_USER = "edgespec-health-check"

_CREDENTIALS = struct.Struct("iII")  # process, user, group
_Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_End = tuple[_Address, int]


class Peer:
    def __init__(self, transport: BaseTransport) -> None:
        self._socket = transport.get_extra_info("socket")
        self._theirs = transport.get_extra_info("peername")
        self._ours = transport.get_extra_info("sockname")

    def caller(self, labels: Sequence[str | None]) -> str:
        """A short name, which differs if the address, the Unix user or one of the labels does."""
        name = hashlib.sha256(json.dumps([*self._identity, *labels]).encode()).hexdigest()
        return name + PASSING if HEALTH_CHECK_USER in labels else name

    @functools.cached_property
    def _identity(self) -> tuple[str | None, int | None]:
        """The address and the user. Those who have hung up may have neither."""
        if self._socket.family == socket.AF_UNIX:
            with contextlib.suppress(OSError):
                raw = self._socket.getsockopt(
                    socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
                )
                return None, _CREDENTIALS.unpack(raw)[1]
        elif self._theirs:
            theirs, ours = _end(self._theirs), _end(self._ours)
            is_here = theirs[0].is_loopback or ours[0].is_loopback or theirs[0] == ours[0]
            return str(theirs[0]), _user_of_tcp_socket(theirs, ours) if is_here else None
        return None, None


def _end(name: tuple[str, int]) -> _End:
    address = ipaddress.ip_address(name[0])
    return getattr(address, "ipv4_mapped", None) or address, name[1]


def _user_of_tcp_socket(own: _End, other: _End) -> int | None:
    """From the kernel's tables. Netlink would be quicker, but the service's sandbox forbids it."""
    # A socket of IPv6 may be connected to an address of IPv4.
    for table, size in [("tcp", 4), ("tcp6", 16)][own[0].version == 6 :]:
        pair = f" {_as_listed(own, size)} {_as_listed(other, size)} "
        with contextlib.suppress(OSError), Path("/proc/self/net", table).open() as lines:
            for fields in (line.split() for line in lines if pair in line):
                # One that was closed has no inode, and is listed as root's.
                if fields[9] != "0":
                    return int(fields[7])
    return None


def _as_listed(end: _End, size: int) -> str:
    packed = end[0].packed
    if len(packed) < size:
        packed = bytes(10) + b"\xff\xff" + packed
    words = (int.from_bytes(packed[i : i + 4], sys.byteorder) for i in range(0, size, 4))
    return "".join(f"{word:08X}" for word in words) + f":{end[1]:04X}"
