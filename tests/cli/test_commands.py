import json
import os
import pty
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import edgespec as api
from edgespec.cli.run import decode_input
from edgespec.device.records import read_records, records_path
from edgespec.storage.disk import format_bytes
from edgespec.storage.paths import cache_home
from edgespec_export import export_bundle
from tests.support import checkpoints
from tests.support.commands import EDGESPEC, STEERED, assert_one_sentence, edgespec
from tests.support.targets import REPOSITORY

pytestmark = pytest.mark.usefixtures("fresh_home")

JSON_KEYS = {
    "text",
    "token_ids",
    "finish_reason",
    "prompt_tokens",
    "new_tokens",
    "steps",
    "mean_accepted",
    "ttft_s",
    "decode_tokens_per_s",
    "backend",
    "drafter",
}


def test_export_build_run_and_stats(command, checkpoint, tmp_path):
    bundle = tmp_path / "my bundle"
    exported = command("export", checkpoint, "-o", bundle, "--weights", "int4")
    assert "Writing int4 weights" in exported.stderr
    size = sum(file.stat().st_size for file in bundle.iterdir() if file.name != "manifest.json")
    for words in (f"int4, {format_bytes(size)}\n", "KL divergence", "top-1 agreement"):
        assert words in exported.stdout
    assert "reproduces the reference logits" in command("build", bundle).stdout
    assert "No runs" in command("stats").stdout

    result = json.loads(command("run", bundle, "Hello", "--max-tokens", 30, "--json").stdout)
    assert result.keys() >= JSON_KEYS
    assert (result["backend"], result["drafter"], result["new_tokens"]) == (
        "cpu",
        "racer-adaptive",
        30,
    )
    streamed = command("run", bundle, "--max-tokens", 30, "--drafter", "none", stdin=b"Hello\n")
    assert streamed.stdout == result["text"] + "\n"
    assert all(words in streamed.stderr for words in ("tokens/s", "on cpu"))

    summary = json.loads(command("stats", "--json").stdout)
    assert [(g["drafter"], g["new_tokens"]) for g in summary["groups"]] == [
        ("none", 30),
        ("racer-adaptive", 30),
    ]
    assert "tiny int4" in command("stats").stdout


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2, "seed": 1, "top_k": 3},
        {"temperature": 2, "seed": 2, "top_p": 0.5},
        {"temperature": 2, "seed": 3, "min_p": 0.5},
        {"repetition_penalty": 3},
        {"system": "Be brief."},
        {"stop": "e"},
        {"raw": True},
    ],
    ids=str,
)
def test_flags_are_the_keywords_of_the_api(command, bundle, options):
    flags = [f"--{k.replace('_', '-')}={v}".removesuffix("=True") for k, v in options.items()]
    result = json.loads(command("run", bundle, "Hi", "--json", "--max-tokens=40", *flags).stdout)
    model = api.load(bundle)
    assert result["token_ids"] == model.generate("Hi", max_tokens=40, **options).token_ids
    others = dict(list(options.items())[:-1])
    assert result["token_ids"] != model.generate("Hi", max_tokens=40, **others).token_ids


def test_a_checkpoint_is_exported_into_the_cache_once(command, checkpoint, bundle):
    first, second = (command("run", checkpoint, "Hi", "--max-tokens=9") for _ in range(2))
    assert first.stdout == second.stdout == command("run", bundle, "Hi", "--max-tokens=9").stdout
    assert "Writing int8" in first.stderr
    assert "Writing int8" not in second.stderr
    os.truncate(next(cache_home().glob("bundles/*/weights.bin")), 10)
    assert api.load(checkpoint).generate("Hi", max_tokens=9).text + "\n" == first.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([""], ["empty"]),
        ([], ["empty"]),
        (["Hi " * 900], ["tokens", "700", "shorten"]),
        (["Hi", "--context=5000"], ["5000", "700"]),
        (["Hi", "--context=0"], ["--context"]),
        (["Hi", "--threads=0"], ["--threads"]),
        (["Hi", "--tree-size=65"], ["--tree-size", "64"]),
        (["Hi", "--tree-size=big"], ["--tree-size", "auto"]),
        (["Hi", "--temperature=-1"], ["--temperature"]),
        (["Hi", "--temperature=warm"], ["--temperature", "--help"]),
        (["Hi", "--colour"], ["--colour", "--help"]),
        (["Hi", "--drafter=falcon"], ["falcon", "racer"]),
        (["Hi", "--drafter=eagle"], ["eagle", "--draft-head"]),
        (["Hi", "--backend=tpu"], ["tpu", "tensorrt"]),
        (["Hi", "--raw", "--system=x"], ["--raw"]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_mistakes_get_one_sentence(command, bundle, arguments, words):
    assert_one_sentence(command("run", bundle, *arguments), *words)


def test_help_says_where_a_drafter_can_change_the_text(command):
    assert "the same, except on onnxruntime" in " ".join(command("run", "--help").stdout.split())


@pytest.mark.parametrize("name", ["run", "datastore", "cache clean"])
def test_a_usage_line_marks_an_argument_once(command, name):
    usage = command(*name.split(), "--help").stdout.splitlines()[0]
    assert "[[" not in usage
    assert usage.count("...") <= 1


def test_wrong_paths_and_settings_get_one_sentence(command, bundle, checkpoint, tmp_path):
    assert_one_sentence(command("run", tmp_path / "none", "Hi"), "does not exist")
    assert_one_sentence(command("run", bundle / "manifest.json", "Hi"), "not a folder")
    assert_one_sentence(command("build", bundle, "--context=0"), "--context")
    assert_one_sentence(command("build", checkpoint), "no manifest.json", "edgespec export")
    assert_one_sentence(command("export", checkpoint, "-o", "x", "--weights=int3"), "int3")
    assert_one_sentence(command("run", bundle, stdin=b"caf\xe9"), "UTF-8")
    for variable, value, word in [
        ("EDGESPEC_CPU_ISA", "mmx", "portable"),
        ("XDG_CACHE_HOME", str(bundle / "manifest.json"), "XDG_CACHE_HOME"),
    ]:
        assert_one_sentence(command("run", bundle, "Hi", env=os.environ | {variable: value}), word)


def test_paths_are_not_mistaken_for_hub_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for missing in ("models/smol", "./other/smol", Path("other/smol"), "~nobody-at-all/smol"):
        with pytest.raises(api.BundleError, match="does not exist"):
            api.load(missing)


def test_with_standard_error_closed_only_text_is_printed(command, bundle):
    quiet = edgespec("run", bundle, "Hi", "--max-tokens=9", preexec_fn=lambda: os.close(2))
    assert quiet.stdout == command("run", bundle, "Hi", "--max-tokens=9").stdout


def test_a_hub_id_that_cannot_be_fetched(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    done = edgespec("export", "nobody/nothing", "-o", tmp_path / "b", env=offline)
    assert_one_sentence(done, "nobody/nothing", "cannot be downloaded")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_input_saved_on_windows(encoding, newline):
    assert decode_input(f"Grüße{newline}世界{newline}".encode(encoding)) == "Grüße\n世界"


def test_a_terminal_that_cannot_show_the_text(bundle):
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert edgespec("run", bundle, "Hi", "--max-tokens=50", env=ascii_only).returncode == 0


def start_long_answer(bundle, control):
    """Each step takes 20 ms, so the answer outlasts the test."""
    control.write_text("slow")
    process = subprocess.Popen(
        [*STEERED, "run", bundle, "Hi", "--drafter=none"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=REPOSITORY,
        env=os.environ | {"CONTROL": str(control)},
    )
    assert process.stdout.read(1)
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGPIPE])
def test_ctrl_c_and_a_closed_pipe_end_cleanly(bundle, number, tmp_path):
    with start_long_answer(bundle, tmp_path / "control") as process:
        if number == signal.SIGINT:
            process.send_signal(number)
        else:
            process.stdout.close()
        errors = process.stderr.read().decode()
    assert process.returncode == 128 + number
    assert not any(word in errors for word in ("Traceback", "Error", "Exception"))
    assert [record.finish_reason for record in read_records(records_path())[0]] == ["cancelled"]


def test_a_chat_on_a_terminal_reuses_earlier_turns(bundle):
    keyboard, terminal = pty.openpty()
    command = [*EDGESPEC, "run", bundle, "--json", "--max-tokens=5"]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE) as process:
        too_long = b"q " * 900
        os.write(keyboard, too_long + b"\nHello\n\nMore\n" + too_long + b"\n/new\nHello\n\x04")
        first, second, again = map(json.loads, process.stdout)
    assert process.returncode == 0
    assert second["cached_tokens"] >= first["prompt_tokens"]
    assert again["token_ids"] == first["token_ids"]


def test_a_chat_with_a_text_model_does_not_take_image_for_a_question(bundle):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"/image frame.png\nHello\n\x04")
    command = [*EDGESPEC, "run", bundle, "--json", "--max-tokens=5"]
    done = subprocess.run(command, stdin=terminal, capture_output=True, text=True)
    assert len(done.stdout.splitlines()) == 1
    assert "takes no images" in done.stderr


def test_a_chat_outlasts_the_context_and_says_what_it_drops(bundle):
    keyboard, terminal = pty.openpty()
    command = [*EDGESPEC, "run", bundle, "--json", "--max-tokens=5", "--context=200"]
    os.write(keyboard, b"What else is there to see?\n" * 12 + b"\x04")
    done = subprocess.run(command, stdin=terminal, capture_output=True, text=True)
    dropped = [json.loads(line)["dropped_messages"] for line in done.stdout.splitlines()]
    assert len(dropped) == 12
    assert f"the {max(dropped)} oldest messages were dropped" in done.stderr


def test_a_bundle_can_be_moved(command, bundle, tmp_path):
    moved = shutil.copytree(bundle, tmp_path / "elsewhere")
    here, there = (command("run", path, "Hi", "--max-tokens=9") for path in (bundle, moved))
    assert here.stdout == there.stdout
    assert "Building" not in there.stderr


def test_thinking_is_switched_by_a_flag(command, tmp_path):
    template = checkpoints.CHATML + "{% if enable_thinking is false %}<think></think>{% endif %}"
    folder = checkpoints.save(tmp_path / "model")
    checkpoints.save_byte_level_tokenizer(folder, template)
    export_bundle(str(folder), tmp_path / "bundle", "fp32")

    def prompt_tokens(level):
        flags = ["--reasoning-effort", level, "--max-tokens", 1, "--json"]
        return json.loads(command("run", tmp_path / "bundle", "Hi", *flags).stdout)["prompt_tokens"]

    assert prompt_tokens("none") - prompt_tokens("high") == len(
        checkpoints.encode("<think></think>")
    )
