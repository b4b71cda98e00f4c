"""Whether the running service answers, as its callers would find it."""

import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from edgespec.errors import SetupError, first_line
from edgespec.server.peers import HEALTH_CHECK_USER
from edgespec.server.settings import Settings, read_settings

# A full queue, or the heat of a build, passes.
_PATIENCE_S, _RETRY_S = 60.0, 2.0
_COMMAND_S = 600
_TIMED_OUT = 124
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_QUESTION = {"prompt": "Hello", "max_tokens": 4, "user": HEALTH_CHECK_USER}


@dataclass(frozen=True)
class HealthCheck:
    #: The operator's own, for a shell.
    command: str | None = None
    allows_degraded: bool = False

    def run(self, config: Path) -> None:
        """Raises SetupError, with what is wrong."""
        if not os.access(config, os.R_OK):
            raise SetupError(f"{config} cannot be read; install the service, and use sudo.")
        settings = read_settings(config, {}, {})
        with _client(settings) as client:
            end = time.monotonic() + _PATIENCE_S
            while problem := self._passing_problem(client):
                if time.monotonic() > end:
                    raise _failure(problem)
                time.sleep(_RETRY_S)
            if self.command:
                _run_command(self.command, settings, f"{client.base_url.join('/v1')}")

    def _passing_problem(self, client: httpx.Client) -> str | None:
        """Raises at a problem that waiting would not mend."""
        try:
            answer = client.post("/v1/completions", json=_QUESTION)
            if answer.status_code != 200:
                refusal = f"a question got {answer.status_code}, {answer.json()['error']['code']}"
                if answer.status_code in (429, 503):
                    return refusal
                raise _failure(refusal)
            problems = client.get("/health").json()["problems"]
        except httpx.HTTPError as error:
            raise _failure(f"it does not answer: {first_line(error)}") from error
        except (ValueError, LookupError, TypeError) as error:
            raise _failure("another program answers at its address") from error
        if problems and not self.allows_degraded:
            return f"it is degraded, which only --allow-degraded accepts: {' '.join(problems)}"
        return None


def _client(settings: Settings) -> httpx.Client:
    host = _LOOPBACK.get(settings.host, settings.host)
    address = httpx.URL(scheme="http", host=host, port=settings.port)
    return httpx.Client(
        base_url="http://localhost" if settings.socket else address,
        transport=httpx.HTTPTransport(uds=settings.socket, verify=False),
        headers={"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else {},
        timeout=settings.timeout_s + 10,
        trust_env=False,
    )


def _run_command(command: str, settings: Settings, url: str) -> None:
    variables = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": settings.api_key or "none"}
    # timeout(1) also ends what the command has started.
    status = subprocess.run(
        ["timeout", "--kill-after=5", str(_COMMAND_S), "sh", "-c", command],
        stdin=subprocess.DEVNULL,
        env=os.environ | variables,
    ).returncode
    if status:
        ending = f"took over {_COMMAND_S} s" if status == _TIMED_OUT else f"exited with {status}"
        raise _failure(f"the check command {ending}")


def _failure(cause: str) -> SetupError:
    return SetupError(
        f"The service failed its health check ({cause.rstrip('.')}); see `journalctl -u edgespec`."
    )
