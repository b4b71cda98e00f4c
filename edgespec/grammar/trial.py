"""A program that compiles a JSON list of schemas' rules, and dies if that costs too much."""

import importlib
import json
import resource
import sys
import threading
import time

_SECONDS, _MEMORY_BYTES = 2, 512 << 20
# A quarter of an ordinary thread's, so that what passes here has room to spare.
_STACK_BYTES = 2 << 20


def main() -> None:
    sys.path[:] = sys.argv[1:]
    matcher = importlib.import_module("llguidance").LLMatcher

    def compile_all() -> None:
        for rules in json.load(sys.stdin):
            matcher.validate_grammar(f"start: {rules.partition(':')[0]}\n{rules}")

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (round(time.process_time()) + _SECONDS,) * 2)
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES,) * 2)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=compile_all).start()


if __name__ == "__main__":
    main()
