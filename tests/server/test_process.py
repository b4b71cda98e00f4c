"""Starting, stopping and failing, as systemd sees it through a real notify socket."""

import concurrent.futures
import os
import resource
import shutil
import signal
import socket
import time

import openai
import pytest

from edgespec.device.records import read_records
from tests.support import boards, checkpoints
from tests.support.commands import assert_one_sentence, edgespec
from tests.support.server import Server, wait_for


class Manager:
    def __init__(self):
        name = f"edgespec-test-{os.getpid()}-{time.monotonic_ns()}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(f"\0{name}")
        self._socket.setblocking(False)
        self.env = {"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": 800_000}

    def heard(self):
        """Since the last call."""
        lines = []
        try:
            while True:
                lines += self._socket.recv(4096).decode().split("\n")
        except BlockingIOError:
            return lines


@pytest.fixture
def manager():
    return Manager()


def test_readiness_the_watchdog_and_a_hung_step(bundle, manager, tmp_path):
    with Server(
        tmp_path, bundle, "--drafter=none", order="hold", env=manager.env, wait=False
    ) as server:
        loading = server.http.get("/health")
        assert (loading.status_code, loading.json()["status"]) == (503, "loading")
        assert server.post().json()["error"]["code"] == "loading"
        time.sleep(0.5)
        assert set(manager.heard()) == {"STATUS=Loading the model", "EXTEND_TIMEOUT_USEC=60000000"}
        server.order("")
        wait_for(lambda: "READY=1" in manager.heard())
        wait_for(lambda: "WATCHDOG=1" in manager.heard())

        server.order("slow")
        with server.ask_and_wait():
            wait_for(lambda: server.health()["busy"])
            manager.heard()
            wait_for(lambda: "WATCHDOG=1" in manager.heard())
            assert server.health()["busy"]

            server.order("hold")
            wait_for(lambda: server.health()["status"] == "degraded")
            manager.heard()
            time.sleep(1)
            assert (manager.heard(), server.http.get("/health").status_code) == ([], 503)


def test_a_missed_known_answer_is_never_ready_though_the_build_is_cached(bundle, manager, tmp_path):
    assert edgespec("build", bundle).returncode == 0
    with Server(
        tmp_path, bundle, "--drafter=none", order="fail", env=manager.env, wait=False
    ) as server:
        assert server.process.wait(60) == 1
        assert "READY=1" not in manager.heard()


def test_a_passing_error_fails_one_request_and_a_fatal_one_the_process(bundle, tmp_path):
    with Server(tmp_path, bundle) as server:
        expected = server.chat([{"role": "user", "content": "My secret"}]).choices
        server.order("fail once")
        with pytest.raises(openai.InternalServerError):
            server.chat()
        assert server.chat([{"role": "user", "content": "My secret"}]).choices == expected
        server.order("fail")
        with pytest.raises(openai.InternalServerError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
            server.chat()
        assert server.process.wait(60) == 1
        assert "RuntimeError at " in server.log
        assert "secret" not in server.log
        assert "Traceback" not in server.log


@pytest.mark.parametrize("finishes", [True, False])
def test_sigterm_drains(bundle, manager, tmp_path, finishes):
    flags = [] if finishes else ["--drain-s=0.3"]
    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        Server(tmp_path, bundle, *flags, env=manager.env | {"WATCHDOG_USEC": ""}) as server,
    ):
        server.order("hold")
        answers = [pool.submit(server.post) for _ in range(2)]
        server.wait_for_requests(waiting=1, busy=True)
        server.process.terminate()
        wait_for(lambda: "STOPPING=1" in manager.heard())
        if finishes:
            assert server.post().json()["error"]["code"] == "stopping"
            server.order("")
        assert [answer.result().status_code for answer in answers] == [200 if finishes else 503] * 2
        assert server.process.wait(60) == 0


def test_kill_9_during_a_build_and_among_writes(bundle, tmp_path):
    env, flags = {"XDG_CACHE_HOME": tmp_path / "cache"}, ["--socket", tmp_path / "api"]
    with Server(tmp_path, bundle, *flags, order="hold", env=env, wait=False):
        wait_for((tmp_path / "steps").exists)
    assert list(tmp_path.glob("cache/edgespec/builds/*/.*.partial"))

    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        Server(tmp_path, bundle, *flags, env=env) as server,
    ):
        assert (tmp_path / "api").stat().st_mode & 0o777 == 0o660
        assert not list(tmp_path.glob("cache/edgespec/builds/*/.*.partial"))
        for _ in range(40):
            pool.submit(server.post)
        wait_for(lambda: len(read_records(tmp_path / "edgespec/runs.jsonl")[0]) > 5)
    path = tmp_path / "edgespec/runs.jsonl"
    whole = path.read_bytes()
    path.write_bytes(whole + whole[:90])  # as a power cut can leave it

    with Server(tmp_path, bundle, *flags, env=env) as server:
        assert server.post().is_success
        assert "Building" not in server.log
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
    records, unreadable = read_records(path)
    assert (len(records), unreadable) == (whole.count(b"\n") + 1, 1)
    assert not (tmp_path / "api").exists()


def test_a_full_disk_stops_the_recording_and_not_the_service(bundle, tmp_path):
    with Server(tmp_path, bundle) as server:
        for _ in range(20):
            server.post()
        size = (tmp_path / "edgespec/runs.jsonl").stat().st_size
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size + 50, -1))
        assert all(server.post().is_success for _ in range(3))
        assert (server.health()["status"], server.log.count("not recorded")) == ("degraded", 1)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
        server.post()
        assert (server.health()["status"], len(server.records)) == ("ready", 21)


def test_throttling_shows_in_the_health_route(server):
    boards.write(server.folder / "orin", {boards.BRAKE: 1})
    response = server.http.get("/health")
    boards.write(server.folder / "orin", {boards.BRAKE: 0})
    assert (response.status_code, response.json()["status"]) == (200, "degraded")


def test_the_journal_gets_priorities(bundle, tmp_path):
    (tmp_path / "log").touch()
    status = (tmp_path / "log").stat()
    with Server(
        tmp_path, bundle, env={"JOURNAL_STREAM": f"{status.st_dev}:{status.st_ino}"}
    ) as server:
        server.post()
        assert server.log.splitlines()[-1].startswith("<6>answer finish=length prompt_tokens=")


def test_mistakes_end_with_the_status_that_systemd_does_not_restart(bundle, tmp_path):
    config, broken = tmp_path / "a.toml", shutil.copytree(bundle, tmp_path / "broken")
    checkpoints.edit_json(broken / "manifest.json", end_ids=[1])
    for line, key in [
        ("prot = 1", "did you mean port"),
        (f'bundle = "{broken}"', "bundle: "),
        (f'bundle = "{bundle}"\ndrafter_state = "none.npz"', "drafter_state: "),
        (f'bundle = "{bundle}"\ncontext = 9999', "context"),
    ]:
        config.write_text(line)
        done = edgespec("serve", "--config", config, "--port=0")
        assert_one_sentence(done, key)
        assert done.returncode == 2


def test_a_port_that_is_taken_is_worth_a_restart(server, bundle):
    done = edgespec("serve", bundle, "--port", server.url.rpartition(":")[2])
    assert_one_sentence(done, "in use", "--port")
    assert done.returncode == 1
