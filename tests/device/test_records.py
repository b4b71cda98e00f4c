import dataclasses
import json

import pytest

import edgespec
from edgespec.device.records import read_records, records_path, summarise

pytestmark = pytest.mark.usefixtures("fresh_home")


def test_a_record_has_the_figures_and_none_of_the_text(bundle):
    result = edgespec.load(bundle).generate(
        "My PIN is secret", system="hidden", stop="private", max_tokens=20
    )
    line = records_path().read_text()
    record = json.loads(line)
    for name in ("backend", "drafter", "prompt_tokens", "new_tokens", "mean_accepted", "ttft_s"):
        assert record[name] == getattr(result, name)
    assert (record["format_version"], record["model"]) == (1, "tiny")
    assert record["decode_tokens_per_s"] > 0
    assert not any(word in line for word in ("secret", "hidden", "private", str(bundle.parent)))
    assert not any(isinstance(value, list) for value in record.values())


def test_recording_can_be_switched_off(bundle):
    edgespec.load(bundle, record=False).generate("Hi", max_tokens=2)
    assert not records_path().exists()


def test_damaged_lines_spoil_no_others(bundle):
    model = edgespec.load(bundle)
    model.generate("Hi", max_tokens=2)
    good = json.loads(records_path().read_text())
    others = [good | {"format_version": 2}, good | {"steps": "3"}, good | {"ttft_s": 1e999}, [], 5]
    with records_path().open("ab") as file:
        file.write("\r\n".join(map(json.dumps, others)).encode() + b'\n\n\xff\0\n{"cut": ')
    model.generate("Hi", max_tokens=2)
    records, unreadable = read_records(records_path())
    assert (len(records), unreadable) == (2, 7)


def test_an_unwritable_record_costs_no_answer(bundle, fresh_home, caplog):
    (fresh_home / "state").write_text("a file, not a folder")
    assert edgespec.load(bundle).generate("Hi", max_tokens=2).new_tokens == 2
    assert "not recorded" in caplog.text


def test_the_arithmetic_of_a_summary(bundle):
    edgespec.load(bundle).generate("Hi", max_tokens=2)
    (first,), _ = read_records(records_path())
    runs = [
        dataclasses.replace(first, steps=s, mean_accepted=m, decode_tokens_per_s=v, ttft_s=t)
        for s, m, v, t in [(10, 1.0, 50.0, 0.1), (30, 3.0, 150.0, 0.9), (0, 1.0, None, 0.2)]
    ]
    plain, racer = summarise([*runs, dataclasses.replace(first, drafter="none")])
    assert (plain.runs, racer.runs, racer.new_tokens) == (1, 3, 6)
    assert (racer.mean_accepted, racer.decode_tokens_per_s, racer.ttft_s) == (2.5, 100, 0.2)


def test_records_rotate_and_the_newest_stay(bundle, monkeypatch):
    monkeypatch.setattr("edgespec.device.records.ROTATION_BYTES", 2000)
    model = edgespec.load(bundle)
    for tokens in range(1, 41):
        model.generate("Hi", max_tokens=tokens)
    records, unreadable = read_records(records_path())
    assert [r.new_tokens for r in records] == list(range(41 - len(records), 41))
    assert unreadable == 0
    assert 6000 < sum(path.stat().st_size for path in records_path().parent.iterdir()) < 14_000
