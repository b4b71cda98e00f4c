import subprocess
import sys

EDGESPEC = [sys.executable, "-m", "edgespec"]


def edgespec(*arguments, stdin=b"", **options):
    done = subprocess.run(
        [*EDGESPEC, *map(str, arguments)], input=stdin, capture_output=True, timeout=300, **options
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def assert_one_sentence(done, *words):
    """A refusal: a non-zero status, and a last line with the cause and the remedy."""
    last = done.stderr.splitlines()[-1]
    assert done.returncode > 0
    assert "Traceback" not in done.stderr
    assert done.stdout == ""
    assert last.startswith("edgespec: ")
    assert "; " in last
    for word in words:
        assert word in last
