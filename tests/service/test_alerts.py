"""jetson/prometheus, under a real promtool."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from tests.support import boards
from tests.support.playbook import fleet_tool
from tests.support.server import Server
from tests.support.targets import REPOSITORY

FOLDER = REPOSITORY / "jetson/prometheus"
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]


def promtool(*arguments):
    done = subprocess.run([fleet_tool("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def series(name, instance, values, **labels):
    """`values` has a sample a minute, in promtool's notation."""
    labels |= {"job": "edgespec", "instance": instance}
    selector = ",".join(f'{key}="{value}"' for key, value in labels.items())
    return [{"series": f"{name}{{{selector}}}", "values": values}]


def decoding(instance, speed, seconds_a_minute=10, **labels):
    labels = {"model": "m", "module": "Orin NX", "power_mode": "25W", "backend": "cuda"} | labels
    return [
        *series("edgespec_new_tokens_total", instance, f"0+{speed * seconds_a_minute}x120"),
        *series("edgespec_decode_seconds_total", instance, f"0+{seconds_a_minute}x120"),
        *series("edgespec_info", instance, "1x120", **labels),
    ]


def assert_fires(folder, alert, inputs, firing):
    """`firing` has, by minute, the boards for which the alert fires."""
    question = f'count by (instance) (ALERTS{{alertname="{alert}", alertstate="firing"}})'
    cases = [
        {
            "expr": question,
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": f'{{instance="{name}"}}', "value": 1} for name in names],
        }
        for minute, names in firing.items()
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": cases}
    file = {"rule_files": [str(FOLDER / "alerts.yml")], "tests": [test]}
    (folder / "test.json").write_text(json.dumps(file))
    promtool("test", "rules", folder / "test.json")


def test_the_example_configuration(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "prometheus")
    (folder / "edgespec.key").write_text("a-key")
    promtool("check", "config", folder / "prometheus.yml")


def test_down(tmp_path):
    histories = {
        "well": ("1x30", "1x30"),
        "off": ("1 0x15 1x14", "1 stale _x15 1x14"),
        "loading": ("1x30", "0x30"),
        "crashing": ("1 0 " * 15, "0 stale " * 15),
        "upgraded": ("1 0 1x28", "1 stale 0 0 1x26"),
    }
    inputs = [
        one
        for name, (up, ready) in histories.items()
        for one in series("up", name, up) + series("edgespec_ready", name, ready)
    ]
    firing = {4: [], 7: ["off", "loading", "crashing"], 20: ["loading", "crashing"]}
    assert_fires(tmp_path, "EdgespecDown", inputs, firing)


def test_hot(tmp_path):
    name = "edgespec_temperature_celsius"
    inputs = series(name, "hot", "95x20", zone="gpu") + series(name, "hot", "60x20", zone="cpu")
    inputs += series(name, "warm", "85x20") + series(name, "briefly", "60 95 95 60x17")
    assert_fires(tmp_path, "EdgespecHot", inputs, {3: [], 6: ["hot"]})
    inputs = series("edgespec_throttled", "mostly", "1 1 1 0 " * 6)
    inputs += series("edgespec_throttled", "seldom", "0 0 0 1 " * 6)
    assert_fires(tmp_path, "EdgespecThrottled", inputs, {3: [], 15: ["mostly"]})


def test_slower_than_peers(tmp_path):
    inputs = decoding("a", 50) + decoding("b", 55) + decoding("c", 42) + decoding("d", 52)
    inputs += decoding("slow", 20) + decoding("fell back", 5, backend="cpu")
    inputs += decoding("idle", 0, seconds_a_minute=0) + decoding("seldom used", 5, 0.5)
    inputs += decoding("saving", 20, power_mode="10W") + decoding("small", 20, module="Orin Nano")
    inputs += decoding("of two", 5, model="large") + decoding("its peer", 30, model="large")
    assert_fires(tmp_path, "EdgespecSlowerThanPeers", inputs, {20: [], 90: ["slow", "fell back"]})


@pytest.mark.exhaustive
def test_the_service_has_every_metric_and_label_of_the_rules(bundle, tmp_path):
    env = {"EDGESPEC_SYSROOT": boards.make_tree(tmp_path / "orin", "agx-orin")}
    with Server(tmp_path, bundle, "--drafter=none", env=env) as server:
        text = server.http.get("/metrics").text
    used = set(re.findall(r"(?<!:)\bedgespec_\w+", " ".join(rule["expr"] for rule in RULES)))
    assert len(used) > 5
    assert used <= set(re.findall(r"(?m)^\w+", text))
    labels = re.findall(r'(\w+)="[^"]', re.search(r"(?m)^edgespec_info.*", text)[0])
    assert {"model", "module", "power_mode"} <= set(labels)
