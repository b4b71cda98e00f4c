"""A program that compiles a JSON list of schemas' rules, and dies if that costs too much."""

import importlib
import json
import os
import resource
import sys
import threading
import time

_SECONDS, _MEMORY_BYTES = 2, 512 << 20
# A quarter of an ordinary thread's, so that what passes here has room to spare.
_STACK_BYTES = 2 << 20
# A grammar can force text without end, and llguidance would compute it all at once.
_MOST_FORCED_BYTES = 16 << 10


def main() -> None:
    sys.path[:] = sys.argv[1:]
    library = importlib.import_module("llguidance")
    tokenizer = library.LLTokenizer("byte")

    def compile_all() -> None:
        for rules in json.load(sys.stdin):
            lark = f"start: {rules.partition(':')[0]}\n{rules}"
            forced = library.LLMatcher(tokenizer, lark, log_level=0).compute_ff_bytes()
            if len(forced) > _MOST_FORCED_BYTES:
                os._exit(1)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (round(time.process_time()) + _SECONDS,) * 2)
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES,) * 2)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=compile_all).start()


if __name__ == "__main__":
    main()
