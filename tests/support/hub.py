"""The Hub's HTTP interface in this process, so that the real client runs and no socket opens."""

import hashlib
import importlib
import re
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub.utils._http import default_client_factory

# Its client's library is httpx or httpx2, by its version.
httpx = importlib.import_module(type(huggingface_hub.get_session()).__module__.partition(".")[0])
_ROUTES = [
    r"/api/models/(?P<repo>[^/]+/[^/]+)(/(?P<kind>revision|tree|paths-info)/(?P<rev>[^/]+))?",
    r"/(?P<repo>[^/]+/[^/]+)/(?P<kind>resolve)/(?P<rev>[^/]+)",
]


class Hub:
    def __init__(self):
        self.is_reachable = True
        #: The bytes of each file that were sent.
        self.sent = {}
        self._revisions = {}

    def __enter__(self):
        transport = httpx.MockTransport(self._answer)
        huggingface_hub.set_client_factory(lambda: httpx.Client(transport=transport))
        return self

    def __exit__(self, *_):
        huggingface_hub.set_client_factory(default_client_factory)
        huggingface_hub.HfFileSystem.clear_instance_cache()

    def publish(self, repository, folder, branch="main"):
        """Returns the commit."""
        paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self._revisions.setdefault(repository, {}).update(
            dict.fromkeys((branch, commit), (commit, files))
        )
        return commit

    def _answer(self, request):
        if not self.is_reachable:
            raise httpx.ConnectError("no route", request=request)
        path = unquote(request.url.path)
        match = next(filter(None, (re.match(route, path) for route in _ROUTES)), None)
        if not match or match["repo"] not in self._revisions:
            return _missing("Repo")
        if not (found := self._revisions[match["repo"]].get(match["rev"] or "main")):
            return _missing("Revision")
        (commit, files), rest = found, path[match.end() + 1 :]
        if match["kind"] in (None, "revision"):
            siblings = [{"rfilename": name} for name in files]
            return httpx.Response(
                200, json={"id": match["repo"], "sha": commit, "siblings": siblings}
            )
        if match["kind"] != "resolve":
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in files.items()
                if name.startswith(rest)
            ]
            return httpx.Response(200, json=entries)
        if rest not in files:
            return _missing("Entry", {"X-Repo-Commit": commit})
        return self._send(request, rest, files[rest], commit)

    def _send(self, request, name, data, commit):
        headers = {"X-Repo-Commit": commit, "ETag": _digest(data)}
        if request.method == "HEAD":
            return httpx.Response(200, headers=headers | {"Content-Length": str(len(data))})
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
            data = data[int(span[1]) : int(span[2]) + 1]
        self.sent[name] = self.sent.get(name, 0) + len(data)
        return httpx.Response(206 if span else 200, headers=headers, content=data)


def _digest(data):
    return hashlib.sha1(data).hexdigest()


def _missing(what, headers=()):
    return httpx.Response(404, headers={"X-Error-Code": f"{what}NotFound", **dict(headers)})
