import dataclasses
import re
import types

import pytest

from edgespec.errors import OptionError
from edgespec.server import startup
from edgespec.server.settings import Settings, read_settings
from tests.support.targets import REPOSITORY


def read(tmp_path, text, environment=None, **flags):
    (tmp_path / "a.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_settings(tmp_path / "a.toml", environment or {}, flags)


def test_flags_override_the_environment_which_overrides_the_file(tmp_path):
    text = 'port = 1\nthreads = 1\ncontext = 200\nbundle = "smol"\nsocket = "api"'
    environment = {"EDGESPEC_PORT": "2", "EDGESPEC_THREADS": "2", "EDGESPEC_RECORD": "false"}
    environment["EDGESPEC_ALLOW_ORIGINS"] = "http://a, http://b:1"
    assert read(tmp_path, text, environment, port=3, host=None) == Settings(
        str(tmp_path / "smol"),
        port=3,
        threads=2,
        context=200,
        record=False,
        allow_origins=["http://a", "http://b:1"],
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows(tmp_path, encoding):
    assert read(tmp_path, "\r\nport = 5\r\n".encode(encoding)) == Settings(port=5)


@pytest.mark.parametrize(
    "line",
    [
        'port = "80"',
        "port = 70000",
        "port = true",
        "host = localhost",
        'host = "0.0.0.0"',
        'host = ""',
        "timeout_s = nan",
        "timeout_s = 0",
        "threads = 0",
        "context = 5",
        'backend = "gpu"',
        'drafter = "fast"',
        "tree_size = 65",
        'prefix_cache_mb = "1GB"',
        "max_celsius = 500",
        'allow_origins = "http://a"',
        'allow_origins = ["http://a/"]',
        'api_key = "two secret words"',
        "api_key = secret",
        "format_version = 2",
        "server.port = 1",
    ],
)
def test_a_mistake_names_its_key(tmp_path, line):
    with pytest.raises(OptionError, match=re.match(r"\w+", line)[0]) as caught:
        read(tmp_path, f"record = true\n{line}\n")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(("version", "remedy"), [("2", "upgrade"), ('"1"', "write format_version")])
def test_only_a_newer_file_asks_for_an_upgrade(tmp_path, version, remedy):
    with pytest.raises(OptionError, match=f"; {remedy}"):
        read(tmp_path, f"format_version = {version}")


def test_a_mistake_in_the_environment_names_its_variable():
    with pytest.raises(OptionError, match="EDGESPEC_MAX_QUEUE: max_queue is 'many'"):
        read_settings(None, {"EDGESPEC_MAX_QUEUE": "many"}, {})


@pytest.mark.parametrize("permission", [{"api_key": "k"}, {"allow_no_key": True}])
def test_another_address_with_a_key_or_an_explicit_flag(permission):
    assert not read_settings(None, {}, {"host": "0.0.0.0", **permission}).is_local


def test_every_key_is_documented_and_the_samples_keys_are_valid(tmp_path):
    manual = (REPOSITORY / "docs/configuration.md").read_text()
    assert all(f"`{field.name}`" in manual for field in dataclasses.fields(Settings))
    sample = re.sub(
        r"^# (?=\w+ =)", "", (REPOSITORY / "jetson/edgespec.toml").read_text(), flags=re.M
    )
    assert read(tmp_path, sample).max_celsius == 85


def test_format_1_keeps_opening():
    settings = read_settings(REPOSITORY / "tests/data/config-v1.toml", {}, {})
    assert (settings.port, settings.tree_size, settings.allow_origins) == (8080, 8, ["*"])


@pytest.mark.parametrize(
    ("asked", "used", "words"),
    [("auto", "cpu", "GPU is not used"), ("auto", "cuda", "TensorRT"), ("cpu", "cpu", "None")],
)
def test_a_gpu_that_is_not_used_as_it_should_be(monkeypatch, asked, used, words):
    monkeypatch.setattr(startup, "has_nvidia_card", lambda: True)
    model = types.SimpleNamespace(backend=used, on_gpu=used == "cuda")
    assert words in str(startup.backend_problem(asked, model))


def test_variables_as_people_type_them():
    typed = {"PORT": "08080", "DRAIN_S": ".5", "RECORD": "False", "TREE_SIZE": "8"}
    environment = {f"EDGESPEC_{key}": text for key, text in typed.items()}
    expected = Settings(port=8080, drain_s=0.5, record=False, tree_size=8)
    assert read_settings(None, environment, {}) == expected
