"""The rollout of docs/fleets.md, over SSH, to three machines under a real systemd.

test_rollout.py has the cases that need no machine.
"""

import json
import time

import pytest

from edgespec.bundle.manifest import MANIFEST_FILE, WEIGHTS_FILE
from tests.support.fleet import NAMES, Fleet
from tests.support.machine_disk import lack
from tests.support.playbook import fleet_tool, write_sums

FIRST, SECOND, THIRD = NAMES
# It runs as the new service's caller, and fails on a board that has the file.
CHECK = (
    'curl -sf -H "Authorization: Bearer $OPENAI_API_KEY" $OPENAI_BASE_URL/models && ! ls /faulty'
)
VARIABLES = {"edgespec_check_command": CHECK, "edgespec_batch": 1}


def processes(fleet):
    command = "systemctl show --value -p MainPID edgespec"
    return {name: machine.run(command) for name, machine in fleet.machines.items()}


def assert_serve(fleet, *models):
    assert [fleet.answers(*pair) for pair in zip(NAMES, models, strict=True)] == [True] * 3


def all_answer_at_first(fleet, kit):
    assert_serve(fleet, "old", "old", "old")
    assert not fleet.answers(FIRST, "new")


def damaged_kits_leave_all_three_answering(fleet, kit):
    before, weights = processes(fleet), kit / "bundle" / WEIGHTS_FILE
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    done = fleet.roll_out(kit, **VARIABLES)
    assert (done.status, done.having("changed")) == (2, [])
    assert "is damaged, or is not a kit" in done.output

    # Damaged before its checksums were taken, so only the board's installer can tell.
    write_sums(kit)
    done = fleet.roll_out(kit, **VARIABLES)
    assert (done.status, done.having("failed"), done.having("changed")) == (2, [FIRST], [FIRST])
    assert WEIGHTS_FILE in done.output.rpartition("fatal:")[2]
    assert_serve(fleet, "old", "old", "old")
    assert processes(fleet) == before
    weights.write_bytes(whole)
    write_sums(kit)


def a_board_that_fails_its_check_is_rolled_back_and_stops_the_rest(fleet, kit):
    before, faulty = processes(fleet), fleet.machines[SECOND]
    state = "cat /etc/systemd/system/edgespec.service /etc/edgespec/*; ls -A /etc/edgespec"
    installed = faulty.run(f"touch /faulty; {state}")
    done = fleet.roll_out(kit, **VARIABLES)
    assert (done.status, done.having("failed")) == (2, [SECOND])
    assert "the check command exited with 1" in done.output
    assert done.sent_to(SECOND) == [f"bundle/{MANIFEST_FILE}", "edgespec.toml"]
    assert_serve(fleet, "new", "old", "old")
    assert faulty.run(state) == installed
    assert processes(fleet)[THIRD] == before[THIRD]


def the_same_command_finishes_the_rollout(fleet, kit):
    before = processes(fleet)
    fleet.machines[SECOND].run("rm /faulty")
    done = fleet.roll_out(kit, **VARIABLES | {"edgespec_batch": 2})
    assert (done.status, done.having("changed")) == (0, [SECOND, THIRD])
    assert done.sent_to(SECOND) == []
    assert_serve(fleet, "new", "new", "new")
    assert processes(fleet)[FIRST] == before[FIRST]
    status = json.loads(fleet.machines[THIRD].run("edgespec service status --json"))
    assert (status["model"], status["previous_model"]) == ("new", "old")


STEPS = [
    all_answer_at_first,
    damaged_kits_leave_all_three_answering,
    a_board_that_fails_its_check_is_rolled_back_and_stops_the_rest,
    the_same_command_finishes_the_rollout,
]


@pytest.mark.exhaustive
def test_a_rollout_to_three_machines(tmp_path):
    if reason := lack():
        pytest.skip(reason)
    fleet_tool("ansible-playbook")
    with Fleet(tmp_path) as fleet:
        start = time.monotonic()
        fleet.start()
        kit = fleet.make_kit("new")
        try:
            for step in STEPS:
                print(f"{time.monotonic() - start:4.0f} s  {step.__name__}", flush=True)
                step(fleet, kit)
        except Exception:
            for name, machine in fleet.machines.items():
                print(name, machine.attempt("journalctl -b -u edgespec -n 40")[1])
            raise
