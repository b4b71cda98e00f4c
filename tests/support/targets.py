"""Instruction sets to test on. Those that this CPU lacks run in kernels/tests/serve_model.cpp."""

import contextlib
import fcntl
import functools
import os
import platform
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

from edgespec.native import binding
from edgespec.tree import TOP_K, Predictions

REPOSITORY = Path(__file__).parents[2]
NAMES = ["avx512-vnni", "avx512", "avx2", "neon-i8mm", "neon-dot", "portable"]

_ARM_COMPILER = "aarch64-linux-gnu-g++"
_ARM = ("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64")
HOST_ISAS = binding.supported_isas()
_STEP, _KEEP, _REWIND, _LOGITS, _EXPERTS_READ, _SNAPSHOT_BYTES, _SAVE, _RESTORE = range(8)


@contextlib.contextmanager
def build_folder(name):
    """For one process at a time. `native` holds the objects that `make install` compiled."""
    folder = REPOSITORY / "build" / (name if name == "native" else f"test-{name}")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


@functools.cache
def build(name, program, *options):
    """Builds a target of kernels/CMakeLists.txt, with warnings as errors."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    flags = ["-DEDGESPEC_TEST_PROGRAMS=ON", "-DEDGESPEC_WERROR=ON", *options]
    with build_folder(name) as folder:
        for command in (
            ["cmake", "-S", REPOSITORY / "kernels", "-B", folder, "-G", "Ninja", *flags],
            ["cmake", "--build", folder, "--target", program],
        ):
            done = subprocess.run(
                command, capture_output=True, text=True, env=os.environ | {"PATH": path}
            )
            assert done.returncode == 0, done.stdout + done.stderr
    return folder / program


def build_for_arm():
    return build("arm", "serve_model", *_ARM, f"-DCMAKE_CXX_COMPILER={_ARM_COMPILER}")


def arm_command(cpu):
    if not (shutil.which(_ARM_COMPILER) and shutil.which("qemu-aarch64")):
        pytest.skip("needs the packages g++-aarch64-linux-gnu and qemu-user")
    return ["qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu", build_for_arm()]


def _command(name):
    if name == "neon-i8mm":
        return arm_command("max")
    if name == "neon-dot":
        return arm_command("cortex-a76")
    if name == "portable-on-arm":
        return arm_command("cortex-a72")
    if name != "avx512-vnni" or "avx2" not in HOST_ISAS:
        pytest.skip(f"{name} cannot be run or emulated on this {platform.machine()} CPU")
    if not Path("/usr/include/simde/x86/avx512/dpbusd.h").exists():
        pytest.skip("needs AVX-512 VNNI, or the package libsimde-dev")
    return [build("native", "serve_avx512")]


def activate(name, monkeypatch, tmp_path):
    """Makes the cpu backend use that target, and returns the name of its instruction set."""
    isa = name.removesuffix("-on-arm")
    monkeypatch.setenv("EDGESPEC_CPU_ISA", isa)
    if name not in HOST_ISAS:
        command = _command(name)
        monkeypatch.setattr(binding, "CpuModel", functools.partial(RemoteModel, command))
        monkeypatch.setattr(binding, "supported_isas", lambda: isas_of(command))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "remote-cache"))
    return isa


def isas_of(command):
    return subprocess.check_output([*command, "--list"], text=True).split()


class RemoteModel:
    """`binding.CpuModel`, in another process."""

    def __init__(
        self,
        command,
        plan,
        weights,
        *,
        isa,
        threads,
        context,
        cache_bits,
        dense_experts,
        state_width,
        target,
        caches,
    ):
        assert not any([target, caches, state_width]), "it runs one model, without hidden states"
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.close = weakref.finalize(self, _stop, self._process)
        options = isa.encode().ljust(16, b"\0") + _words(
            threads, context, cache_bits, dense_experts, 0
        )
        self._send(options, plan, weights.tobytes())
        size = len(bytes(binding.OperatorRecord()))
        self.vocab_size = binding.OperatorRecord.from_buffer_copy(plan[-size:]).output.width

    def step(self, tokens, parents, first_logit_row, states):
        self._send(_words(_STEP, first_logit_row), _words(*tokens), _words(*(parents or [])))
        return Predictions(*(self._receive(t).reshape(-1, TOP_K) for t in (np.int32, np.float32)))

    def cpu_seconds(self):
        return 0.0

    def use_threads(self, count):
        """The other process keeps them all."""

    def keep(self, path):
        self._send(_words(_KEEP, *path))

    def rewind(self, length):
        self._send(_words(_REWIND, length))
        return int(self._receive(np.int32)[0])

    def snapshot_bytes(self):
        self._send(_words(_SNAPSHOT_BYTES))
        return int(self._receive(np.int64)[0])

    def save_snapshot(self, to):
        self._send(_words(_SAVE, to.size))
        to[:] = self._receive(np.uint8)

    def restore_snapshot(self, length, saved):
        self._send(_words(_RESTORE, length), saved.tobytes())

    def logits(self, row):
        self._send(_words(_LOGITS, row))
        return self._receive(np.float32)

    def experts_read(self):
        self._send(_words(_EXPERTS_READ))
        return int(self._receive(np.int32)[0])

    def _send(self, *messages):
        for message in messages:
            self._process.stdin.write(len(message).to_bytes(8, "little") + message)
        self._process.stdin.flush()

    def _receive(self, dtype):
        length = self._process.stdout.read(8)
        assert length, f"serve_model ended with status {self._process.wait()}"
        return np.frombuffer(self._process.stdout.read(int.from_bytes(length, "little")), dtype)


def _words(*numbers):
    return np.array(numbers, np.int32).tobytes()


def _stop(process):
    process.communicate()
    assert process.returncode == 0
