"""Our TensorRT code against each version's real bindings, over an empty libnvinfer."""

import subprocess

import pytest

from tests.support import encoder_engines, engines, tensorrt_names, versions
from tests.support.targets import REPOSITORY

pytestmark = pytest.mark.tensorrt_names


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder, source = (
        tmp_path_factory.mktemp("nvinfer"),
        REPOSITORY / "tests/support/empty_tensorrt.c",
    )
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "empty.so"], check=True)
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        for major in (10, 11):
            (folder / f"lib{name}.so.{major}").symlink_to("empty.so")
    return folder


@pytest.mark.parametrize(
    ("version", "lacking"),
    [
        ("10.3", "INetworkDefinition.add_attention"),
        ("10.13", "INetworkDefinition.add_moe"),
        ("10.16", "INetworkDefinition.add_fully_connected"),
        ("11.4", "BuilderFlag.FP16"),
    ],
)
def test_every_name_exists_and_a_plugin_keeps_its_fields(libraries, version, lacking):
    folder = versions.folder_of(f"tensorrt-{version}")
    report = versions.run_module(tensorrt_names.__name__, folder, [libraries], lacking)
    assert report["version"].startswith(f"{version}.")
    assert report["missing"] == [lacking]
    assert report["survives"]


def test_the_search_for_names_covers_every_class_and_the_interpreter():
    names = tensorrt_names.names_used()
    assert set(tensorrt_names.CLASSES.values()) <= {name.split(".")[0] for name in names}
    stand_ins = {
        "Runtime": vars(engines._Runtime) | vars(encoder_engines.Runtime),
        "ICudaEngine": vars(engines._Engine) | vars(encoder_engines.Engine),
        "IExecutionContext": vars(engines._Context) | vars(encoder_engines.Context),
    }
    for real, members in stand_ins.items():
        assert {f"{real}.{name}" for name in members if name[0] != "_"} <= names
    assert {"enqueue", "create_plugin", "log", "phase_start"} <= tensorrt_names.methods_overridden()
