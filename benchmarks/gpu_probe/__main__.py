"""Checks and times the CUDA kernels on random weights, with no network and no model.

python -m benchmarks.gpu_probe --fetch-wheels    (beforehand, with a network)
python -m benchmarks.gpu_probe -o DIR
"""

# Only the standard library may be imported here, since the first stage installs the rest.
import argparse
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_probe import REPOSITORY, ProbeError, runner, wheels
from benchmarks.gpu_probe.stages import SECONDS, STAGES, Settings
from benchmarks.gpu_probe.table import table


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_probe",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("-o", "--output", type=Path, metavar="DIR", help="for the report and the log")
    job.add_argument("--fetch-wheels", action="store_true", help="fill the wheel folder, and end")
    add = parser.add_argument
    add("--wheels", type=Path, default=REPOSITORY / "build" / "probe-wheels", metavar="DIR")
    add("--installed", action="store_true", help="use this Python's edgespec; build nothing")
    add("--only", nargs="+", choices=[stage.name for stage in STAGES], help="besides the build")
    add("--seconds", type=float, default=SECONDS, help="of the whole run (default: %(default)s)")
    add("--work", type=Path, metavar="DIR", help="keep the installation, kernels and models here")
    add("--rehearse", action="store_true", help="tiny sizes, as the emulator needs")
    arguments = parser.parse_args()
    if not 0 < arguments.seconds < float("inf"):
        parser.error("--seconds must be positive")
    return arguments


def probe(arguments: argparse.Namespace) -> bool:
    stages = [s for s in STAGES if s is STAGES[0] or s.name in (arguments.only or [s.name])]
    with tempfile.TemporaryDirectory(prefix="edgespec-probe-") as temporary:
        settings = Settings(
            work=str(Path(arguments.work or temporary).resolve()),
            wheels=None if arguments.installed else str(arguments.wheels.resolve()),
            is_rehearsal=arguments.rehearse,
        )
        report = runner.run(stages, settings, arguments.output, arguments.seconds)
    print(f"\n{table(report)}\nThe full figures are in {arguments.output / runner.REPORT}.")
    return bool(report["passed"])


def main() -> int:
    arguments = parse_arguments()
    # A stage has its own process group, so it would outlive a probe that died without unwinding.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if arguments.fetch_wheels:
            size = wheels.fetch(arguments.wheels)
            print(f"{size / 1e6:.1f} MB of wheels are in {arguments.wheels}.")
            return 0
        return 0 if probe(arguments) else 1
    except (ProbeError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
