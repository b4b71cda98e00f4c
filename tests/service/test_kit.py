"""scripts/try-kit-under-qemu.sh goes further: it installs a kit, and generates text."""

import email
import os
import shutil
import subprocess
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from edgespec.bundle.reader import Bundle
from edgespec.errors import SetupError
from edgespec.service import kit
from edgespec.storage.disk import sha256_of
from tests.support import targets
from tests.support.commands import assert_one_sentence


def unmet_requirements(wheels, python):
    """By the wheels' own metadata, on a board."""
    board = {
        "python_version": python,
        "python_full_version": f"{python}.0",
        "platform_machine": "aarch64",
    }
    found = {}
    for path in wheels.iterdir():
        name, version, _, tags = parse_wheel_filename(path.name)
        assert all(tag.platform == "any" or tag.platform.endswith("aarch64") for tag in tags)
        with zipfile.ZipFile(path) as wheel:
            member = min(
                (n for n in wheel.namelist() if n.endswith(".dist-info/METADATA")), key=len
            )
            found[name] = version, email.message_from_bytes(wheel.read(member))
    wanted, unmet = [Requirement("edgespec[serve,tensorrt]"), Requirement("pip")], []
    for requirement in wanted:
        version, metadata = found.get(requirement.name.lower().replace("_", "-"), (None, None))
        if not version or version not in requirement.specifier:
            unmet.append(requirement)
            continue
        assert (
            f"{python}.0" in Requirement(f"python{metadata.get('Requires-Python', '')}").specifier
        )
        for needed in map(Requirement, metadata.get_all("Requires-Dist", [])):
            extras = ["", *requirement.extras]
            applies = not needed.marker or any(
                needed.marker.evaluate(board | {"extra": e}) for e in extras
            )
            wanted += [needed] * (applies and needed not in wanted)
    return unmet, {name: version for name, (version, _) in found.items()}


def reuse_the_objects_for_arm(monkeypatch):
    """The NEON tests compile the same sources with the same compiler."""
    cross_compile = kit._cross_compile

    def in_their_folder(*arguments):
        targets.build_for_arm()
        with targets.build_folder("arm") as objects:
            monkeypatch.setenv("SKBUILD_BUILD_DIR", str(objects))
            return cross_compile(*arguments)

    monkeypatch.setattr(kit, "_cross_compile", in_their_folder)


def test_kits_for_python_3_10_and_3_12(command, bundle, exhaustive, tmp_path, monkeypatch):
    if not shutil.which("aarch64-linux-gnu-g++"):
        pytest.skip("needs the package g++-aarch64-linux-gnu")
    if not exhaustive:
        reuse_the_objects_for_arm(monkeypatch)
    folder = tmp_path / "kit"
    done = command("kit", bundle, "--jetpack=6.2", "-o", folder)
    assert done.returncode == 0, done.stderr
    unmet, versions = unmet_requirements(folder / "wheels", "3.10")
    assert (unmet, versions["numpy"].major, versions["cuda-bindings"].major) == ([], 1, 12)
    assert not any(name.startswith(("nvidia", "tensorrt", "torch")) for name in versions)
    assert Bundle(folder / "bundle").id == Bundle(bundle).id

    # The same wheel serves every JetPack.
    (wheel,) = folder.glob("wheels/edgespec-*-py3-none-manylinux_2_35_aarch64.whl")
    monkeypatch.setattr(
        kit, "_cross_compile", lambda _, to: to.mkdir() or to / shutil.copy(wheel, to)
    )
    kit.make_kit(bundle, folder, "7", None, None)
    assert unmet_requirements(folder / "wheels", "3.12")[0] == []

    def install(*flags):
        flags = flags or ("--prefix", tmp_path / "p")
        return subprocess.run([folder / "install.sh", *flags], capture_output=True, text=True)

    assert "the kit is for Python 3.12 aarch64" in install().stderr
    (folder / "bundle/tokenizer.json").write_text("{}")
    assert "damaged" in install().stderr
    assert ("needs root" if os.geteuid() else "damaged") in install("--tune").stderr
    assert "not known; give none, --tune" in install("--prefix", tmp_path / "p", "--tune").stderr
    assert not (tmp_path / "p").exists()


@pytest.mark.parametrize(
    ("found", "remedy"),
    [("3.10 x86_64", "copy it to the board"), ("3.12 aarch64", "this board's --jetpack")],
)
def test_another_processor_and_another_python_have_their_own_remedies(found, remedy, tmp_path):
    script = shutil.copy(targets.REPOSITORY / "jetson/install.sh", tmp_path)
    (tmp_path / "python-version").write_text("3.10\n")
    (tmp_path / "SHA256SUMS").write_text(f"{sha256_of(tmp_path / 'install.sh')}  install.sh\n")
    (python := tmp_path / "python").write_text(f"#!/bin/sh\necho {found}\n")
    python.chmod(0o755)
    command, variables = ["sh", script, "--prefix", tmp_path / "p"], {"PYTHON": str(python)}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert (done.returncode, remedy in done.stderr) == (1, True), done.stderr


def test_a_library_that_jetpack_6_could_not_load_is_refused():
    kit.check_symbol_versions("Name: GLIBC_2.4 Name: GLIBC_2.34 GLIBCXX_3.4.30 CXXABI_1.3.9")
    for version in ("GLIBC_2.38", "GLIBCXX_3.4.32", "CXXABI_1.3.15"):
        with pytest.raises(SetupError, match=version):
            kit.check_symbol_versions(f"Name: {version}  Flags: none")


def test_mistakes(command, bundle, tmp_path):
    (tmp_path / "mine.txt").write_text("precious")
    assert_one_sentence(command("kit", bundle, "--jetpack=5", "-o", tmp_path / "a"), "JetPack 5")
    assert_one_sentence(command("kit", bundle, "--jetpack=7", "-o", tmp_path), "other files")
    flags = ["--jetpack=7", "--source", tmp_path, "-o", tmp_path / "a"]
    assert_one_sentence(command("kit", bundle, *flags), "--source")


def test_it_names_the_drafters_files_that_it_leaves_out(bundle, tmp_path, caplog):
    files = {"drafter_state": "/srv/state.npz", "datastore": "/srv/corpus.npz"}
    config = tmp_path / "edgespec.toml"
    config.write_text(
        'drafter = "sam-recycling"\n' + "".join(f'{k} = "{v}"\n' for k, v in files.items())
    )
    with pytest.raises(SetupError, match="not edgespec's source"):
        kit.make_kit(bundle, tmp_path / "kit", "6.2", tmp_path, config)
    assert all(f"does not hold {path}, the {key}" in caplog.text for key, path in files.items())
