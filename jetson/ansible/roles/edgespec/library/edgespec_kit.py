"""The board's side of a rollout. It runs in the system's Python, before edgespec is there.

`staged` gathers the kit from files that the board has, and returns the names of the others.
`installed` runs the kit's install.sh, which keeps the new service only if it is healthy.
"""

import fcntl
import hashlib
import os
import re
import shutil
from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule

_KIT = {
    "sums": {"type": "str", "required": True},
    "tune": {"type": "bool", "required": True},
    "check_command": {"type": "str", "required": True},
    "allow_degraded": {"type": "bool", "required": True},
    "root": {"type": "path", "required": True},
}
_SUMS_FILE = "SHA256SUMS"


class Board:
    def __init__(self, module: Any) -> None:
        self._module, kit = module, module.params["kit"]
        self._root = root = Path(kit["root"])
        self.folder, self._receipt = root / "opt/edgespec/kit", root / "opt/edgespec/kit.receipt"
        self._program = root / "usr/local/bin/edgespec"
        self._sums_text = kit["sums"].strip() + "\n"
        self._sums = {
            name: digest for digest, name in re.findall(r"(?m)^(\w{64}) [ *](.+)$", self._sums_text)
        }
        if "install.sh" not in self._sums or any(
            name.startswith("/") or ".." in Path(name).parts for name in self._sums
        ):
            module.fail_json(msg=f"This is not a kit's {_SUMS_FILE}; make one with `edgespec kit`.")
        self._tune_flags = ["--tune"] * kit["tune"]
        self._check_flags = ["--allow-degraded"] * kit["allow_degraded"]
        if kit["check_command"]:
            self._check_flags.append(f"--check-command={kit['check_command']}")

    def lock(self) -> None:
        """Until this process ends. An install goes on after its playbook was interrupted."""
        umask = os.umask(0o022)
        # The configuration may hold the API key.
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.umask(umask)
        fcntl.flock(os.open(self.folder, os.O_RDONLY), fcntl.LOCK_EX)

    def has_kit(self) -> bool:
        return self._receipt.exists() and self._receipt.read_text() == self._state()

    def is_healthy(self) -> bool:
        command = [str(self._program), "service", "check", *self._check_flags]
        return self._program.exists() and self._run(command)[0] == 0

    def find_files(self) -> dict[str, Path | None]:
        """For each file of the kit, one on this board with the same content."""
        bundles = list(self._root.glob("opt/edgespec/bundles/*"))
        found = {}
        for name, digest in self._sums.items():
            places = [self.folder / name]
            if name.startswith("bundle/"):
                places += [bundle / name.removeprefix("bundle/") for bundle in bundles]
            found[name] = next((place for place in places if _sha256(place) == digest), None)
        return found

    def stage(self, found: dict[str, Path | None]) -> None:
        # install.sh would install an earlier kit's wheels too.
        for path in list(self.folder.rglob("*")):
            if not path.is_dir() and found.get(str(path.relative_to(self.folder))) != path:
                path.unlink()
        # An empty draft-head would be taken for a damaged one.
        for path in sorted(self.folder.rglob("*"), reverse=True):
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()
        for name, source in found.items():
            target = self.folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if source and source != target:
                is_beside = source.stat().st_dev == target.parent.stat().st_dev
                (os.link if is_beside else shutil.copyfile)(source, target)
        (self.folder / _SUMS_FILE).write_text(self._sums_text)

    def install(self) -> None:
        flags = ["--check", *self._check_flags, *self._tune_flags]
        status, output, log = self._run(["sh", str(self.folder / "install.sh"), *flags])
        if status:
            reason = log.strip().rpartition("\n")[2] or f"install.sh exited with {status}."
            self._module.fail_json(msg=reason, rc=status, stdout=output, stderr=log)
        self._receipt.write_text(self._state())
        # The service has its own copy, from which the next kit is staged.
        shutil.rmtree(self.folder / "bundle")

    def _state(self) -> str:
        """It changes with the kit, and with an install or a rollback by hand."""
        files = ["etc/systemd/system/edgespec.service"]
        files += ["etc/edgespec/edgespec.toml"] * ("edgespec.toml" in self._sums)
        facts = [self._sums_text, self._tune_flags, [_sha256(self._root / name) for name in files]]
        return hashlib.sha256(repr(facts).encode()).hexdigest() + "\n"

    def _run(self, command: list[str]) -> Any:
        # Ansible would otherwise expand the check command's variables before its shell does.
        return self._module.run_command(command, expand_user_and_vars=False)


def _sha256(path: Path) -> str | None:
    if not path.is_file():
        return None
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def main() -> None:
    arguments = {
        "state": {"choices": ["staged", "installed"], "required": True},
        "kit": {"type": "dict", "options": _KIT, "required": True},
    }
    module = AnsibleModule(arguments, supports_check_mode=True)
    board, is_real = Board(module), not module.check_mode
    try:
        if is_real:
            board.lock()
        if module.params["state"] == "installed":
            board.install()
            module.exit_json(changed=True)
        # A board that has the kit and is not healthy gets it again.
        if board.has_kit() and (not is_real or board.is_healthy()):
            module.exit_json(changed=False, missing=[])
        found = board.find_files()
        if is_real:
            board.stage(found)
    except OSError as error:
        module.fail_json(msg=f"The board's disk failed ({error}); check that it has room.")
    missing = [name for name, place in found.items() if not place]
    module.exit_json(changed=True, missing=missing, folder=str(board.folder))


if __name__ == "__main__":
    main()
