"""How the probe runs its stages, whatever they do."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu_probe import ProbeError, runner, wheels
from benchmarks.gpu_probe.stages import SECONDS, STAGES, STAGES_SHARE, Settings, Stage
from benchmarks.gpu_probe.table import table
from tests.support.server import wait_for
from tests.support.targets import REPOSITORY

PATIENCE_S = 1000


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Takes each stage's code by its name."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def run_stages(**bodies):
        for name, body in bodies.items():
            head = "import json, os, subprocess, time\ndef run(session):\n"
            (tmp_path / f"{name}.py").write_text(head + textwrap.indent(body, " "))
        stages = [Stage(name, 1, name) for name in bodies]
        settings = Settings(str(tmp_path / "work"), None, is_rehearsal=True)
        report = runner.run(stages, settings, tmp_path, len(stages) * PATIENCE_S / STAGES_SHARE)
        assert json.loads((tmp_path / runner.REPORT).read_text()) == report
        return report

    return run_stages


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_stage_that_hangs_is_killed_with_its_children_and_the_next_runs(
    run, tmp_path, monkeypatch
):
    wait, partial = subprocess.Popen.wait, tmp_path / "work/hangs.json"

    def out_of_time_once_it_hangs(process, timeout):
        if "hangs" in process.args:
            wait_for(partial.exists)
            assert timeout <= PATIENCE_S + 1
            timeout = min(timeout, 0.1)
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", out_of_time_once_it_hangs)
    report = run(
        hangs="session.figure('pids', value=[os.getpid(), subprocess.Popen(['sleep', '99']).pid])\n"
        "time.sleep(99)",
        follows=f"session.figure('saw', value=json.load(open({str(tmp_path / runner.REPORT)!r})))",
    )
    hangs, follows = report["stages"].values()
    assert (hangs["status"], follows["status"], report["passed"]) == ("timed out", "passed", False)
    wait_for(lambda: all(map(has_ended, hangs["figures"]["pids"])))
    assert follows["figures"]["saw"]["stages"] == {"hangs": hangs}


def test_failures_keep_their_results_and_stop_nothing(run):
    report = run(
        raises="session.figure('a', 1, value=2)\nraise ValueError('no GPU')",
        dies="os.kill(os.getpid(), 9)",
        differs="session.check('sum', 'it differs', error=float('nan'), limit=1)",
        lacks="session.check('sum', None)\nsession.skip('ncu', 'it is absent')",
    )
    stages = report["stages"]
    assert [(done["status"], done["reason"]) for done in stages.values()] == [
        ("failed", "ValueError: no GPU"),
        ("failed", "it died of signal 9"),
        ("failed", "sum: it differs"),
        ("skipped", "ncu: it is absent"),
    ]
    assert stages["raises"]["figures"] == {"a": {"1": 2}}
    assert not report["passed"]
    assert "ValueError: no GPU" in table(report)
    assert "met" not in table(report).split()


@pytest.mark.parametrize(
    ("build_s", "second_deadline"),
    [(10, 10 + 510 * 20 / 450), (70, 90), (999, 140 + 380 * 20 / 450)],
)
def test_stages_that_all_hang_still_end_in_time(build_s, second_deadline, tmp_path, monkeypatch):
    times = [0]

    def hang(deadline, *_):
        times.append(deadline if times[1:] else min(deadline, build_s))

    monkeypatch.setattr(runner, "time", types.SimpleNamespace(monotonic=lambda: times[-1]))
    monkeypatch.setattr(runner, "_run_until", hang)
    runner.run(STAGES, Settings(str(tmp_path), None, False), tmp_path, SECONDS)
    assert (times[2], times[-1]) == pytest.approx((second_deadline, 520))


def command(*arguments):
    # Without site-packages, as on a machine where nothing is installed yet.
    return [sys.executable, "-S", "-m", "benchmarks.gpu_probe", *map(str, arguments)]


def test_the_parent_needs_only_the_standard_library_and_fails_with_a_stage(tmp_path):
    (tmp_path / "numpy.py").write_text("raise ImportError('broken')")
    done = subprocess.run(
        command("-o", tmp_path, "--installed", "--only", "limits"),
        cwd=REPOSITORY,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.count("ImportError: broken") == 2
    assert "Unknown GPU" in done.stdout


def test_a_stage_does_not_outlive_the_probe(tmp_path):
    note = tmp_path / "pid"
    hang = f"import os, time\nos.symlink(str(os.getpid()), {str(note)!r})\ntime.sleep(99)"
    (tmp_path / "numpy.py").write_text(hang)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    with subprocess.Popen(
        command("-o", tmp_path, "--installed"), cwd=REPOSITORY, env=environment
    ) as probe:
        wait_for(note.is_symlink)
        probe.terminate()
        assert probe.wait() == 128 + signal.SIGTERM
    wait_for(lambda: has_ended(int(note.readlink().name)))


def test_wheels_that_are_too_large_are_refused(tmp_path, monkeypatch):
    def download(*arguments):
        folder = arguments[arguments.index("--dest") + 1]
        Path(folder, "numpy-2-py3-none-any.whl").write_bytes(bytes(1001))

    monkeypatch.setattr(wheels, "_pip", download)
    (tmp_path / "numpy-1-py3-none-any.whl").write_text("an older one")
    assert wheels.fetch(tmp_path) == 1001
    monkeypatch.setattr(wheels, "MOST_BYTES", 1000)
    with pytest.raises(ProbeError, match="may travel"):
        wheels.fetch(tmp_path)


def test_the_systems_own_libraries_are_preferred(tmp_path, monkeypatch):
    for name in ("numpy", "psutil", "packaging"):
        (tmp_path / f"{name}-1-py3-none-any.whl").touch()
    monkeypatch.setattr(wheels, "_pip", lambda *_, **__: None)
    monkeypatch.setattr(wheels, "version_of", {"numpy": "2", "packaging": "21"}.get)
    used = wheels.install(tmp_path, tmp_path / "site")
    assert [name.partition("-")[0] for name in used] == ["packaging", "psutil"]
