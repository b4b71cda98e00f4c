"""`edgespec`, with a backend that obeys the file in $CONTROL before every step.

hold: wait. slow: take 20 ms. fail: raise. fail once. say TEXT: answer with it.
Under `hold schemas`, the next schema's trial waits instead.
"""

import os
import subprocess
import time
from pathlib import Path

from edgespec.cli.main import main
from edgespec.errors import BackendError
from tests.support.scripts import ScriptedBackend
from tests.support.wrapping import before_each_cpu_step, wrap_loaded_models

CONTROL = Path(os.environ["CONTROL"])


def obey():
    with CONTROL.with_name("steps").open("a") as steps:
        steps.write(".")
    while (order := CONTROL.read_text()) == "hold":
        time.sleep(0.01)
    if order == "slow":
        time.sleep(0.02)
    if order == "fail once":
        CONTROL.write_text("")
        raise RuntimeError("with a visitor's secret")
    if order == "fail":
        raise BackendError("CUDA failed with CUDA_ERROR_ILLEGAL_ADDRESS; restart the program.")


def script():
    order = CONTROL.read_text()
    return order.removeprefix("say ") if order.startswith("say ") else None


def run_when_told(*arguments, run=subprocess.run, **options):
    if CONTROL.read_text() == "hold schemas":
        CONTROL.write_text("holding")
        while CONTROL.read_text() == "holding":
            time.sleep(0.01)
    return run(*arguments, **options)


subprocess.run = run_when_told
before_each_cpu_step(obey)
wrap_loaded_models(lambda target: ScriptedBackend(target, script))
main()
