"""The tables of docs/deployment.md, under a real systemd.

One machine goes through all the steps in order, since a boot or an install takes minutes.
"""

import json
import time

import pytest

from tests.support.machine import Machine
from tests.support.machine_disk import ENVIRONMENT, QUICK, lack, make_disk

# As the page spells it, in a shell that has activated the environment.
SUDO = f'PATH={ENVIRONMENT}/bin:$PATH; sudo {{}} "$(which edgespec)"'
SERVICE = f"{SUDO.format('')} service"
CONFIG = "/etc/edgespec/edgespec.toml"
TRIAL = "/run/systemd/system/edgespec.service.d/00-trial.conf"
QUESTION = json.dumps({"messages": [{"role": "user", "content": "A secret"}], "max_tokens": 3})
HEALTH = "curl -s localhost:8000/health"


def ask(key):
    """The command prints the answer, and then its status on a line of its own."""
    return (
        f"curl -s -w '\\n%{{http_code}}' -H 'Authorization: Bearer {key}' --json '{QUESTION}' "
        "localhost:8000/v1/chat/completions"
    )


def show(machine, name, unit="edgespec"):
    return machine.run(f"systemctl show --value -p {name} {unit}")


def wait_for(machine, name, value, unit="edgespec"):
    machine.wait_until(f'[ "$(systemctl show --value -p {name} {unit})" = {value} ]')


def order(machine, word):
    machine.run(f"echo {word} >/opt/steering/next; mv /opt/steering/next /opt/steering/order")


def assert_serves(machine, model, key):
    machine.wait_until("[[ $(systemctl is-active edgespec) =~ ^(active|failed) ]]")
    answer, _, status = machine.run(ask(key)).rpartition("\n")
    assert (status, json.loads(answer).get("model")) == ("200", model)
    assert key in machine.run(f"cat {CONFIG}")


def assert_settled(machine):
    assert machine.run("ls -A /etc/edgespec") == "edgespec.toml"
    assert f"--config {CONFIG} " in show(machine, "ExecStart")
    assert TRIAL not in show(machine, "DropInPaths")
    assert show(machine, "NeedDaemonReload") == "no"


def hold_a_request(machine, key):
    order(machine, "hold")
    machine.run(f"rm -f /run/held; {ask(key)} >/run/held &")
    machine.wait_until(f"{HEALTH} -H 'Authorization: Bearer {key}' | grep '\"busy\": *true'")


def the_released_service_boots_from_an_image(machine):
    machine.boot()
    assert machine.run("ls /sys/class/net") == "lo"
    assert_serves(machine, "old", "old-key")


def a_power_cut_during_an_upgrade_that_cannot_start_leaves_the_old_one(machine):
    machine.run(f"""echo '{QUICK}socket = "/run/api.sock"' >/srv/bad.toml""")
    command = f"{ENVIRONMENT}/bin/edgespec service install /srv/new --config /srv/bad.toml"
    # The installer is frozen, so that it cannot undo anything before the cut.
    machine.run(f"""{command} &
        until [ -e {TRIAL} ]; do kill -0 $!; sleep 2; done
        kill -STOP $!""")
    machine.run("systemctl daemon-reload; sync")
    assert TRIAL in show(machine, "DropInPaths")
    machine.cut_power()
    machine.boot()
    assert_serves(machine, "old", "old-key")


def a_failed_upgrade_puts_the_old_one_back(machine):
    status, output = machine.attempt(f"{SERVICE} install /srv/new --config /srv/bad.toml")
    assert (status, "the earlier one is put back" in output) == (1, True), output
    assert "Cannot listen on /run/api.sock" in machine.run("journalctl --sync; journalctl -b")
    assert_serves(machine, "old", "old-key")
    assert_settled(machine)
    assert len(machine.run("ls /opt/edgespec/bundles").split()) == 1


def an_upgrade_switches_the_bundle_and_the_configuration(machine):
    machine.run(f"""printf '{QUICK}api_key = "new-key"\\ndrain_s = 600\\n' >/srv/new.toml""")
    assert "new is served" in machine.run(f"{SERVICE} install /srv/new --config /srv/new.toml")
    assert_serves(machine, "new", "new-key")
    assert_settled(machine)
    assert "/home/robot/.local/bin" in show(machine, "BindReadOnlyPaths")


def after_a_power_cut_only_units_that_ask_wait_for_the_model(machine):
    machine.run("""systemctl add-wants multi-user.target nv-load-display-modules.service
        touch /opt/no-driver-yet
        echo hold >/opt/steering/order
        sync /opt /opt/steering/order /etc/systemd/system/multi-user.target.wants""")
    machine.cut_power()
    machine.boot()
    wait_for(machine, "ActiveState", "activating", "nv-load-display-modules")
    assert show(machine, "ActiveState") == "inactive"
    machine.run("rm /opt/no-driver-yet; systemctl start --no-block asks")
    machine.wait_until(f"{HEALTH} | grep loading")
    wait_for(machine, "ActiveState", "active", "multi-user.target")
    states = [show(machine, "ActiveState", unit) for unit in ("edgespec", "asks")]
    assert states == ["activating", "inactive"]
    order(machine, "go")
    assert_serves(machine, "new", "new-key")
    wait_for(machine, "ActiveState", "active", "asks")


def the_sockets_group_cannot_read_the_key(machine):
    machine.run(f"usermod -aG edgespec robot; sudo -u edgespec cat {CONFIG}")
    assert "Permission denied" in machine.attempt(f"sudo -u robot cat {CONFIG}")[1]


def the_records_and_the_journal_have_figures_and_no_prompt(machine):
    stats = machine.run(f"{SUDO.format('XDG_STATE_HOME=/var/lib')} stats")
    assert "new int4" in stats
    journal = machine.run("journalctl --sync; journalctl -u edgespec")
    assert ("tokens" in journal, "A secret" in journal) == (True, False)


def the_watchdog_replaces_a_service_whose_step_hangs(machine):
    assert show(machine, "NRestarts") == "0"
    hold_a_request(machine, "new-key")
    wait_for(machine, "NRestarts", 1)
    order(machine, "go")
    assert "Watchdog timeout" in machine.run("journalctl --sync; journalctl -b -u edgespec")
    assert_serves(machine, "new", "new-key")


def a_stop_lets_admitted_requests_finish(machine):
    hold_a_request(machine, "new-key")
    machine.run("systemctl stop --no-block edgespec")
    machine.wait_until("systemctl show -p StatusText edgespec | grep Finishing")
    assert machine.run(ask("new-key")).endswith("\n503")
    order(machine, "go")
    machine.run("systemctl stop edgespec")
    machine.wait_until("[ -s /run/held ]")
    assert machine.run("cat /run/held").endswith("\n200")
    assert show(machine, "ActiveState") == "inactive"


def a_stop_during_the_imports_is_no_failure(machine):
    # Without the steering, whose imports come before ours. Bit 14 is a handler for SIGTERM.
    machine.run("""mv /opt/steering/sitecustomize.py /opt/steering/aside
        systemctl start --no-block edgespec""")
    wait_for(machine, "SubState", "start")
    machine.run(f"""status=/proc/{show(machine, "MainPID")}/status
        until (( 0x$(grep SigCgt $status | cut -f2) >> 14 & 1 )); do sleep 0.2; done
        systemctl stop edgespec
        mv /opt/steering/aside /opt/steering/sitecustomize.py""")
    assert (show(machine, "ActiveState"), show(machine, "StatusText")) == ("inactive", "")


def a_rollback_returns_to_the_bundle_before(machine):
    assert "old is served" in machine.run(f"{SERVICE} rollback")
    assert_serves(machine, "old", "new-key")
    status = json.loads(machine.run(f"{ENVIRONMENT}/bin/edgespec service status --json"))
    assert (status["model"], status["previous_model"], status["state"]) == ("old", "new", "active")


def a_fatal_error_is_restarted_and_a_mistake_in_the_configuration_is_not(machine):
    machine.run(f"echo 'prot = 1' >>{CONFIG}")
    order(machine, "fail")
    assert machine.run(ask("new-key")).endswith("\n500")
    wait_for(machine, "ActiveState", "failed")
    order(machine, "go")
    assert (show(machine, "NRestarts"), show(machine, "ExecMainStatus")) == ("1", "2")
    assert "'prot'" in machine.attempt("journalctl --sync; systemctl status -l edgespec")[1]


def a_purge_of_a_failed_service_leaves_nothing(machine):
    machine.run(f"cp -r /etc/systemd/system/edgespec.service.d /srv; {SERVICE} uninstall --purge")
    assert machine.run("find /etc /opt /run /var -name '*edgespec*'") == ""
    assert machine.run("systemctl is-system-running") == "running"


def a_first_install_serves(machine):
    machine.run("cp -r /srv/edgespec.service.d /etc/systemd/system")
    assert "new is served" in machine.run(f"{SERVICE} install /srv/new")
    assert json.loads(machine.run(HEALTH))["model"] == "new"
    assert_settled(machine)
    assert machine.run("systemctl is-enabled edgespec") == "enabled"
    ask_backend = "from edgespec.service.systemctl import Systemd; print(Systemd().backend())"
    assert machine.run(f"{ENVIRONMENT}/bin/python -c '{ask_backend}'") == "cpu"


STEPS = [
    the_released_service_boots_from_an_image,
    a_power_cut_during_an_upgrade_that_cannot_start_leaves_the_old_one,
    a_failed_upgrade_puts_the_old_one_back,
    an_upgrade_switches_the_bundle_and_the_configuration,
    after_a_power_cut_only_units_that_ask_wait_for_the_model,
    the_sockets_group_cannot_read_the_key,
    the_records_and_the_journal_have_figures_and_no_prompt,
    the_watchdog_replaces_a_service_whose_step_hangs,
    a_stop_lets_admitted_requests_finish,
    a_stop_during_the_imports_is_no_failure,
    a_rollback_returns_to_the_bundle_before,
    a_fatal_error_is_restarted_and_a_mistake_in_the_configuration_is_not,
    a_purge_of_a_failed_service_leaves_nothing,
    a_first_install_serves,
]


@pytest.mark.exhaustive
def test_the_service_under_systemd(tmp_path):
    if reason := lack():
        pytest.skip(reason)
    machine, start = Machine(*make_disk(tmp_path)), time.monotonic()
    try:
        for step in STEPS:
            print(f"{time.monotonic() - start:4.0f} s  {step.__name__}", flush=True)
            step(machine)
    except AssertionError:
        print(machine.attempt("journalctl -b -u edgespec -n 60")[1])
        raise
    finally:
        machine.cut_power()
    (tmp_path / "disk").unlink()
