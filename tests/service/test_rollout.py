"""The role under a real ansible-core, on folders that stand in for boards."""

import json
import shutil

import pytest

from tests.support.docs import example
from tests.support.playbook import fleet_tool, roll_out, run_playbook, write_sums
from tests.support.targets import REPOSITORY

# Like the real one, it checks the kit, and changes nothing if the service is not healthy.
INSTALL = """set -e
kit=$(dirname "$0"); root=$(realpath "$kit/../../..")
(cd "$kit"; sha256sum --quiet --check SHA256SUMS; find * -type f | sort >"$root/kit-files")
basename "$root" >>"$root/../order"
printf '%s\\n' "$@" >"$root/flags"
if [ -e "$root/faulty" ]; then printf 'Starting.\\nIt failed its health check.\\n' >&2; exit 1; fi
cd "$root"
mkdir -p opt/edgespec/bundles etc/systemd/system usr/local/bin
rm -rf opt/edgespec/bundles/id ill
cp -r "$kit/bundle" opt/edgespec/bundles/id
cp "$kit/bundle/manifest.json" etc/systemd/system/edgespec.service
printf '#!/bin/sh\\n[ ! -e %s/ill ]\\n' "$root" >usr/local/bin/edgespec
chmod +x usr/local/bin/edgespec
"""
FILES = ["bundle/manifest.json", "bundle/weights.bin", "install.sh", "wheels/a-1.whl"]


class Boards:
    def __init__(self, folder, *names):
        self.folder, self.kit = folder, folder / "my kit"
        local = {"ansible_connection": "local", "ansible_become": False, "edgespec_poll_s": 1}
        local["ansible_python_interpreter"] = "{{ ansible_playbook_python }}"
        local["ansible_remote_tmp"] = local["ansible_async_dir"] = str(folder / "ansible/remote")
        self.hosts = {name: local | {"edgespec_root": str(folder / name)} for name in names}
        for name in names:
            (folder / name).mkdir()
        self.write(dict.fromkeys(FILES, "1") | {"install.sh": INSTALL})

    def write(self, files):
        for name, text in files.items():
            (self.kit / name).parent.mkdir(parents=True, exist_ok=True)
            (self.kit / name).write_text(text)
        write_sums(self.kit)

    def roll_out(self, *flags, **variables):
        (self.folder / "order").write_text("")
        return roll_out(self.folder, self.hosts, self.kit, *flags, **variables)

    @property
    def order(self):
        """Of the last rollout's installs."""
        return (self.folder / "order").read_text().split()


def test_a_failure_stops_the_rest(tmp_path):
    boards, check = Boards(tmp_path, "a", "b"), """test "$HOME" = '~ a;b' # $(x)"""
    (tmp_path / "a/faulty").touch()
    done = boards.roll_out(edgespec_check_command=check, edgespec_tune="yes")
    assert (done.status, done.having("failed"), boards.order) == (2, ["a"], ["a"])
    assert '"msg": "It failed its health check."' in done.output
    assert (done.sent_to("a"), list((tmp_path / "b").iterdir())) == (FILES, [])
    flags = (tmp_path / "a/flags").read_text().splitlines()
    assert flags == ["--check", f"--check-command={check}", "--tune"]
    assert (tmp_path / "a/opt/edgespec/kit").stat().st_mode & 0o777 == 0o700


@pytest.mark.exhaustive
def test_the_example(tmp_path):
    boards = Boards(tmp_path, "robot-1", "robot-2", "robot-3")
    boards.kit.rename(tmp_path / "kit")
    (tmp_path / "jetson").symlink_to(REPOSITORY / "jetson")
    (tmp_path / "boards.ini").write_text(example("fleets.md", "Rolling out a kit", "ini"))
    (tmp_path / "host_vars").mkdir()
    for name, variables in boards.hosts.items():
        (tmp_path / f"host_vars/{name}.json").write_text(json.dumps(variables))
    program, *arguments = example("fleets.md", "Rolling out a kit", "sh").split()
    done = run_playbook(tmp_path, [fleet_tool(program), *arguments])
    assert (done.status, boards.order) == (0, list(boards.hosts))


@pytest.mark.exhaustive
def test_one_board_that_is_on_goes_first_and_then_batches(tmp_path):
    boards = Boards(tmp_path, "off", "a", "b", "c", "d")
    boards.hosts["off"] |= {"ansible_connection": "ssh"}
    boards.hosts["off"] |= {"ansible_ssh_common_args": "-F /dev/null -o ProxyCommand=false"}
    (tmp_path / "b/faulty").touch()
    done = boards.roll_out(edgespec_batch=2)
    assert (done.having("failed"), boards.order[0]) == (["b"], "a")
    assert sorted(boards.order) == ["a", "b", "c"]

    (tmp_path / "b/faulty").unlink()
    done = boards.roll_out(edgespec_batch=2)
    assert (done.status, done.having("failed"), boards.order) == (2, ["off"], ["b", "d"])
    assert ("was not reached" in done.output, done.sent_to("b")) == (True, [])


@pytest.mark.exhaustive
def test_only_what_changed_is_sent_or_done(tmp_path):
    boards, board = Boards(tmp_path, "a"), tmp_path / "a"
    assert boards.roll_out("--check").having("changed") == ["a"]
    assert list(board.iterdir()) == []
    boards.write({"bundle/draft-head/weights.bin": "head", "edgespec.toml": "api_key = 'secret'"})
    done = boards.roll_out("--diff")
    assert (done.status, "secret" in done.output) == (0, False)
    done = boards.roll_out()
    assert (done.status, done.having("changed"), boards.order) == (0, [], [])

    shutil.rmtree(boards.kit / "bundle/draft-head")
    for name in ("wheels/a-1.whl", "edgespec.toml"):
        (boards.kit / name).unlink()
    boards.write({"bundle/manifest.json": "2", "wheels/a-2.whl": "2"})
    assert boards.roll_out().sent_to("a") == ["bundle/manifest.json", "wheels/a-2.whl"]
    listed = set((board / "kit-files").read_text().split())
    assert listed == {"SHA256SUMS", *FILES[:3], "wheels/a-2.whl"}
    assert not (board / "opt/edgespec/bundles/id/draft-head").exists()

    # A board whose bundle has rotted is mended, and one that was rolled back by hand is noticed.
    (board / "ill").touch()
    (board / "opt/edgespec/bundles/id/weights.bin").write_text("rotten")
    assert (boards.roll_out().sent_to("a"), boards.order) == (["bundle/weights.bin"], ["a"])
    (board / "etc/systemd/system/edgespec.service").write_text("1")
    assert (boards.roll_out().sent_to("a"), boards.order) == ([], ["a"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", ["changed", "missing file", "no kit", "other sums"])
def test_a_damaged_kit_reaches_no_board(tmp_path, fault):
    boards = Boards(tmp_path, "a", "b")
    if fault == "changed":
        (boards.kit / "bundle/weights.bin").write_text("2")
    elif fault == "no kit":
        shutil.rmtree(boards.kit)
    else:
        (boards.kit / "install.sh").unlink()
    if fault == "other sums":
        write_sums(boards.kit)
    done = boards.roll_out()
    assert (done.status, "not a kit" in done.output) == (2, True)
    assert list(tmp_path.glob("[ab]/*")) == []
