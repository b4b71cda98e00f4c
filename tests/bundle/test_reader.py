import json
import os
import shutil

import numpy as np
import onnx
import pytest

import edgespec
from edgespec.bundle.onnx_graph import read_graph, write_graph
from edgespec.bundle.reader import Bundle
from tests.support.checkpoints import edit_json, edit_manifest

FILES = ["manifest.json", "model.onnx", "weights.bin", "tokenizer.json", "chat_template.jinja"]


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy")


@pytest.mark.parametrize("name", FILES)
def test_a_missing_file_is_named(copy, name):
    (copy / name).unlink()
    with pytest.raises(edgespec.BundleError, match=f"{name} is missing; copy"):
        edgespec.load(copy)


@pytest.mark.parametrize("name", FILES)
def test_a_cut_file_is_named(copy, name):
    os.truncate(copy / name, 40)
    with pytest.raises(edgespec.BundleError, match=f"{name} is damaged"):
        edgespec.load(copy)


@pytest.mark.parametrize("name", FILES[1:])
def test_one_changed_bit_is_noticed_after_the_build_too(copy, name):
    edgespec.load(copy)
    before, data = (copy / name).stat(), bytearray((copy / name).read_bytes())
    data[len(data) // 2] ^= 1
    (copy / name).write_bytes(data)
    os.utime(copy / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(edgespec.BundleError, match=f"{name} is damaged .its checksum"):
        edgespec.load(copy)


def test_a_newer_format_is_refused_with_both_versions(copy):
    edit_json(copy / "manifest.json", remove=["sizes"], format_version=7)
    with pytest.raises(edgespec.BundleError, match=r"version 7.*up to version 3; upgrade"):
        edgespec.load(copy)


def test_a_changed_manifest_is_noticed_but_its_line_endings_are_free(copy):
    path = copy / "manifest.json"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert Bundle(copy).manifest.end_ids == [2]
    edit_json(path, end_ids=[3])
    with pytest.raises(edgespec.BundleError, match=r"manifest.json is damaged .its checksum"):
        Bundle(copy)


def leaves(value, path=()):
    yield path
    items = value.items() if isinstance(value, dict) else []
    for key, item in enumerate(value[:1]) if isinstance(value, list) else items:
        yield from leaves(item, (*path, key))


@pytest.mark.parametrize("wrong", [None, "text", -1, 10**12, float("nan"), [], {}])
def test_any_wrong_value_in_the_manifest_is_refused_or_harmless(copy, wrong):
    text, refused = (copy / "manifest.json").read_text(), 0
    for *parents, key in list(leaves(json.loads(text)))[1:]:
        manifest = place = json.loads(text)
        for parent in parents:
            place = place[parent]
        place[key] = wrong
        (copy / "manifest.json").write_text(json.dumps(manifest))
        edit_manifest(copy)
        try:
            edgespec.load(copy, drafter="none", record=False).generate("Hi", max_tokens=2)
        except edgespec.EdgespecError:
            refused += 1
    assert refused > 25


def test_a_manifest_cannot_name_files_outside_the_bundle(copy):
    files = json.loads((copy / "manifest.json").read_text())["files"]
    edit_manifest(copy, files=files | {"../other": files["model.onnx"]})
    with pytest.raises(edgespec.BundleError, match="'files'"):
        Bundle(copy)


@pytest.mark.parametrize("weights", ["int8", "int4", "fp16", "fp32"])
def test_the_graph_is_valid_onnx_of_the_kind_that_tensorrt_takes(bundles, weights, tmp_path):
    path = bundles[weights] / "model.onnx"
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    types = {onnx.numpy_helper.to_array(tensor).dtype.name for tensor in graph.initializer}
    assert types <= {"int8", "int32", "float16", "float32"}
    for node in graph.node:
        assert all(node.input)
        assert {"plugin_version", "plugin_namespace"} <= {a.name for a in node.attribute}
    write_graph(read_graph(path), tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == path.read_bytes()


def test_mutated_graphs_are_refused_or_read(copy):
    path, random, refused = copy / "model.onnx", np.random.default_rng(0), 0
    original = path.read_bytes()
    for _ in range(400):
        data = bytearray(original)
        data[random.integers(len(data))] = random.integers(256)
        path.write_bytes(data)
        try:
            read_graph(path)
        except ValueError:
            refused += 1
    assert refused > 200
