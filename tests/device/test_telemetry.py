import json
import os
import shutil
import threading
import time
import types

import pynvml
import pytest

import edgespec
from edgespec.device import nvml
from edgespec.device.board import read_board
from edgespec.device.monitor import Monitor, Watch
from edgespec.device.pacing import Pacer
from edgespec.device.sensors import Reading, SysfsSensors
from tests.support import boards
from tests.support.wrapping import before_each_cpu_step


@pytest.fixture
def orin(tmp_path, monkeypatch, fresh_home):
    monkeypatch.setenv("EDGESPEC_SYSROOT", str(tmp_path / "orin"))
    return boards.make_tree(tmp_path / "orin", "agx-orin")


@pytest.mark.parametrize(
    ("name", "watts", "facts"),
    [
        ("agx-orin", 2.399 + 0.400 + 4.032, ("AGX Orin 64GB", "36.4.3", "6.2", "MAXN")),
        ("orin-nano", 5.0, ("Orin Nano", "36.4.3", "6.2", "15W")),
        ("thor", 19.78, ("AGX Thor", "38.2.0", "7.0", "MAXN")),
    ],
)
def test_each_boards_total_counts_no_rail_twice(name, watts, facts, tmp_path):
    root = boards.make_tree(tmp_path, name)
    board, reading = read_board(root), SysfsSensors(root).read()
    assert (board.module, board.l4t, board.jetpack, board.power_mode) == facts
    assert board.model == boards.BOARDS[name]["model"]
    assert reading.watts == pytest.approx(watts)
    assert "NC" not in reading.rail_watts
    assert (reading.gpu_hz, reading.throttled, reading.cpu_hz) == (306_000_000, False, None)


def test_a_thor_carrier_without_vin_gives_the_modules_total(tmp_path):
    shutil.rmtree(boards.make_tree(tmp_path, "thor") / "sys/bus/i2c/drivers/ina238")
    reading = SysfsSensors(tmp_path).read()
    assert (reading.watts, reading.power_scope) == (pytest.approx(13.484), "module")


@pytest.mark.parametrize("fault", ["-398", "", "error", "folder", "would block"])
def test_what_cannot_be_read_is_missing_and_never_zero(orin, fault):
    rail = orin / "sys/bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon3/curr1_input"
    for path in (rail, orin / boards.ZONE):
        path.unlink()
        if fault in ("folder", "would block"):
            (os.mkdir if fault == "folder" else os.mkfifo)(path)
        else:
            path.write_text(fault.replace("398", "398000"))
    reading = SysfsSensors(orin).read()
    assert (reading.watts, reading.celsius) == (None, {})
    assert reading.rail_watts.keys() == {"VDD_CPU_CV", "VIN_SYS_5V0", "VDDQ_VDD2_1V8AO"}


def test_a_machine_without_sensors(tmp_path):
    assert (read_board(tmp_path), SysfsSensors(tmp_path).read()) == (None, Reading())


def test_the_arithmetic_of_an_answers_energy():
    watch = Watch("MAXN")
    for watts, celsius, events in [(10, 50, 4), (None, 70, 4), (20, 60, 4)]:
        watch.add(Reading(watts, "board", celsius={"tj": celsius}, overcurrent_events=events))
    seen = watch.conditions(seconds=2, tokens=60)
    assert (seen.watts, seen.joules_per_token, seen.peak_celsius) == (15, 0.5, 70)
    assert (seen.energy_reliable, seen.throttled) == (True, False)
    watch.add(Reading(overcurrent_events=5))
    seen = watch.conditions(seconds=0.9, tokens=60)
    assert (seen.energy_reliable, seen.throttled) == (False, True)
    assert set(vars(Watch(None).conditions(2, 60)).values()) == {None}


def test_energy_reaches_the_records_stats_and_bench(command, orin, bundle, monkeypatch, tmp_path):
    from edgespec.cli.app import run_command

    boards.write(orin, {boards.BRAKE: 1})
    # Sleeping only from here on spares the build's check and the measuring of rows.
    edgespec.load(bundle).close()
    before_each_cpu_step(lambda: time.sleep(0.05), monkeypatch.setattr)
    model = edgespec.load(bundle, drafter="none")
    result = model.generate("Hi", max_tokens=21)
    seconds = result.ttft_s + 20 / result.decode_tokens_per_s
    assert result.joules_per_token == pytest.approx(6.831 * seconds / 21)

    (group,) = json.loads(command("stats", "--json").stdout)["groups"]
    assert group["joules_per_token"] == result.joules_per_token
    assert (group["power_mode"], group["throttled_runs"]) == ("MAXN", 1)
    assert group["device"] == boards.BOARDS["agx-orin"]["model"]
    assert " 6.8 " in command("stats").stdout

    (tmp_path / "one.txt").write_text("Hi")
    flags = [f"--questions={tmp_path}/one.txt", "--drafters=none", "--max-tokens=21"]
    monkeypatch.setattr("edgespec.bench.runner._WARM_UPS", 0)
    run_command(["bench", str(bundle), f"-o{tmp_path}/out", *flags])
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    figures = summary["methods"]["none"]["overall"]
    assert figures["joules_per_token"] == pytest.approx(6.831 / figures["tokens_per_s"])
    assert (summary["settings"]["power_mode"], figures["throttled_share"]) == ("MAXN", 1)
    time.sleep(0.3)
    assert "sensors" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(("celsius", "pause"), [(70, 0), (77.5, 0.1), (80, 0.9), (99, 0.9)])
def test_the_pause_grows_towards_the_limit(orin, celsius, pause):
    boards.write(orin, {boards.ZONE: round(1000 * celsius)})
    monitor = Monitor()
    assert Pacer(monitor, 80).pause_after(0.1) == pytest.approx(pause)
    assert Pacer(monitor, None).pause_after(0.1) == 0


def test_a_hot_board_pauses_between_steps_and_gives_the_same_text(orin, bundle, monkeypatch):
    pauses, sleep = [], time.sleep

    def counting(seconds):
        pauses.extend([seconds] * (threading.current_thread() is threading.main_thread()))
        sleep(seconds)

    monkeypatch.setattr(time, "sleep", counting)
    cool = edgespec.load(bundle, drafter="none", max_celsius=80).generate("Hi", max_tokens=20)
    assert pauses == []
    boards.write(orin, {boards.ZONE: 81_000})
    hot = edgespec.load(bundle, drafter="none", max_celsius=80).generate("Hi", max_tokens=20)
    assert hot.text == cool.text
    assert len(pauses) >= 19


def test_a_limit_needs_a_sensor(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGESPEC_SYSROOT", str(tmp_path))
    with pytest.raises(edgespec.OptionError, match="needs a temperature sensor"):
        edgespec.load(bundle, max_celsius=80)


def test_a_desktop_gpu_is_found_by_name_and_process(monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    # Each name must exist in the real library.
    for name, stand_in in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetName": ["T400", "RTX", "RTX"].__getitem__,
        "nvmlDeviceGetComputeRunningProcesses": lambda h: [
            types.SimpleNamespace(pid=os.getpid() * (h != 1))
        ],
        "nvmlDeviceGetPowerUsage": lambda handle: 100_500 * handle,
        "nvmlDeviceGetTemperature": lambda *_: 61,
        "nvmlDeviceGetClockInfo": unsupported,
        "nvmlDeviceGetUtilizationRates": unsupported,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda _: (
            pynvml.nvmlClocksThrottleReasonSwThermalSlowdown
        ),
    }.items():
        monkeypatch.setattr(pynvml, name, stand_in)
    assert nvml.open_nvml("RTX").read() == Reading(201, "gpu", celsius={"gpu": 61}, throttled=True)
    monkeypatch.setattr(pynvml, "nvmlInit", unsupported)
    assert nvml.open_nvml("RTX") is None


@pytest.fixture
def one_gpu(monkeypatch):
    """NVML's answers, which a test may change."""
    answers = {
        "nvmlInit": None,
        "nvmlDeviceGetCount": 1,
        "nvmlDeviceGetHandleByIndex": 0,
        "nvmlDeviceGetName": "RTX",
        "nvmlDeviceGetPowerUsage": 20_000,
        "nvmlDeviceGetTotalEnergyConsumption": 5_000_000,
        "nvmlDeviceGetUtilizationRates": types.SimpleNamespace(gpu=73),
        "nvmlDeviceGetTemperature": 50,
        "nvmlDeviceGetClockInfo": 900,
        "nvmlDeviceGetCurrentClocksThrottleReasons": 0,
    }
    for name in answers:
        monkeypatch.setattr(pynvml, name, lambda *_, name=name: answers[name])
    return answers


def test_a_gpus_energy_comes_from_its_counter_and_not_its_lagging_power(one_gpu, monkeypatch):
    clock = types.SimpleNamespace(monotonic=iter([10.0, 12.0]).__next__, sleep=time.sleep)
    monkeypatch.setattr("edgespec.device.monitor.time", clock)
    with Monitor("RTX").watching() as watch:
        one_gpu["nvmlDeviceGetTotalEnergyConsumption"] += 600_000
        conditions = watch.conditions(seconds=2, tokens=100)
    assert (conditions.watts, conditions.joules_per_token) == (300, 6)


@pytest.mark.usefixtures("one_gpu")
def test_thors_load_comes_from_nvml(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGESPEC_SYSROOT", str(boards.make_tree(tmp_path, "thor")))
    reading = Monitor().read()
    assert (reading.gpu_load, reading.power_scope) == (0.73, "board")


@pytest.mark.parametrize(("revision", "jetpack"), [("4.0", "6.1"), ("4.2", "6.1"), ("4.3", "6.2")])
def test_jetpacks_that_share_a_release_of_l4t(revision, jetpack, tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/nv_tegra_release").write_text(f"# R36 (release), REVISION: {revision}, GCID")
    assert read_board(tmp_path).jetpack == jetpack
