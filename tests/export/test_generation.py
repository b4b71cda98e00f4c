"""generation_config.json, the template's end of turn, adapters, and exports that go stale."""

import shutil

import huggingface_hub
import pytest
import transformers

import edgespec
from edgespec import export_cache
from edgespec.bundle.reader import Bundle
from edgespec.storage.paths import cache_home
from edgespec_export import export_bundle
from edgespec_export.generation import read_generation
from tests.support.checkpoints import edit_json
from tests.support.commands import assert_one_sentence


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


def test_cut_offs_without_do_sample_apply_once_a_caller_samples(folder, bundle):
    edit_json(folder / "generation_config.json", temperature=0.6, top_k=2, top_p=0.9)
    ours, plain = edgespec.load(folder), edgespec.load(bundle)
    options = {"max_tokens": 20, "seed": 1}
    assert ours.generate("Hi", **options).text == plain.generate("Hi", **options).text
    options["temperature"] = 2
    sampled = ours.generate("Hi", **options).text
    assert sampled == plain.generate("Hi", top_k=2, top_p=0.9, **options).text
    assert sampled != plain.generate("Hi", **options).text


def test_the_length_and_suppressed_tokens_are_those_of_transformers(folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer("one two", return_tensors="pt")

    def theirs(**options):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        return model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :].tolist()

    usual = theirs(max_new_tokens=4)
    edit_json(folder / "generation_config.json", max_new_tokens=7, suppress_tokens=usual)
    export_bundle(str(folder), tmp_path / "bundle", "fp32")
    model = edgespec.load(tmp_path / "bundle")
    assert model.generate("one two", raw=True).token_ids == theirs()
    asked = model.generate("one two", raw=True, max_tokens=4, logit_bias=dict.fromkeys(usual, 0))
    assert asked.token_ids == usual


def test_stop_strings_apply_unless_the_caller_has_its_own(folder, bundle):
    whole = edgespec.load(bundle).generate("Hi", max_tokens=30).text
    stop = next(letter for letter in whole[3:] if letter.isalpha())
    edit_json(folder / "generation_config.json", stop_strings=[stop, "true", "false"])
    model = edgespec.load(folder)
    assert model.generate("Hi", max_tokens=30).text == whole.partition(stop)[0]
    assert model.generate("Hi", max_tokens=30, stop="never said").text == whole
    assert model.generate("Hi", schema={"type": "boolean"}).text in ("true", "false")


@pytest.mark.parametrize("setting", [{"top_h": 0.4}, {"num_beams": 4}, {"bad_words_ids": [[5]]}])
def test_other_settings_are_refused_by_name(folder, setting):
    edit_json(folder / "generation_config.json", **setting)
    with pytest.raises(edgespec.ExportError, match=f"sets {next(iter(setting))}.*--drop-unsup"):
        export_bundle(str(folder), folder.parent / "bundle")


def test_a_flag_drops_them(command, folder):
    edit_json(folder / "generation_config.json", num_beams=4)
    arguments = "export", folder, "-o", folder.parent / "bundle"
    assert_one_sentence(command(*arguments), "num_beams")
    done = command(*arguments, "--drop-unsupported")
    assert (done.returncode, "sets num_beams" in done.stderr) == (0, True)


@pytest.mark.parametrize(
    "setting", [{"max_new_tokens": 0}, {"stop_strings": [""]}, {"suppress_tokens": ["a"]}]
)
def test_impossible_defaults(folder, setting):
    edit_json(folder / "generation_config.json", **setting)
    with pytest.raises(edgespec.ExportError, match=f"damaged .{next(iter(setting))} is"):
        export_bundle(str(folder), folder.parent / "bundle")


@pytest.mark.parametrize(
    ("turn", "end"),
    [
        ("{{ m.role }}: {{ m.content }}<|stop|>\n", "<|stop|>"),
        ("<|next|>{{ m.role }}\n{{ m.content }}\n", "<|next|>"),
        ("### {{ m.role }}<|next|>{{ m.content }}\n", None),
        ("{{ raise_exception('no') }}", None),
    ],
)
def test_the_templates_end_of_turn_ends_an_answer(folder, turn, end):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    tokenizer.add_tokens(["<|stop|>", "<|next|>"], special_tokens=True)
    tokenizer.chat_template = f"{{% for m in messages %}}{turn}{{% endfor %}}"
    ends = set(read_generation(folder, False).end_ids(config, tokenizer))
    own = {tokenizer.convert_tokens_to_ids(end)} if end else set()
    assert ends == {config.eos_token_id, tokenizer.eos_token_id} | own


def test_an_adapter_is_never_left_out(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(edgespec.ExportError, match=r"both a model and an adapter .*--adapter"):
        edgespec.load(folder)


@pytest.mark.usefixtures("fresh_home")
def test_a_changed_checkpoint_replaces_its_export_and_its_builds(folder):
    for most in (3, 5, 5):
        edit_json(folder / "generation_config.json", max_new_tokens=most)
        assert edgespec.load(folder).generate("Hi").new_tokens == most
    (export,) = (path for path in (cache_home() / "bundles").iterdir() if path.is_dir())
    assert [path.name for path in (cache_home() / "builds").iterdir()] == [Bundle(export).id]


@pytest.mark.usefixtures("fresh_home")
def test_a_hub_id_follows_its_repository_and_works_offline(folder, tmp_path, monkeypatch):
    commits = []

    def commit(name, most):
        commits.append(shutil.copytree(folder, tmp_path / name))
        edit_json(commits[-1] / "generation_config.json", max_new_tokens=most)

    def download(_, name, **__):
        if not commits:
            raise ConnectionError("no route")
        return commits[-1] / name

    def length():
        return edgespec.load("owner/name").generate("Hi").new_tokens

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: commits[-1])
    commit("first", 3)
    assert length() == 3
    commit("second", 5)
    assert length() == 5
    monkeypatch.setattr(export_cache, "export", lambda *_, **__: pytest.fail("exported again"))
    assert length() == 5
    commits.clear()
    assert length() == 5
