"""How long one refused request makes `/health`, and another caller's short request, wait."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.serving import CHAT, connect, running_server

_SHORT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "user": "other"}
_PAUSE_S = 0.02


def _schema(definition: dict[str, Any]) -> dict[str, Any]:
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": definition}}}


def _said(content: object) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}]}


def costly_requests() -> Iterator[tuple[str, dict[str, Any]]]:
    many = [str(n) for n in range(190_000)]
    yield "6,500 properties", _schema({"properties": {n: {"type": "string"} for n in many[:6500]}})
    bounded = {n: {"type": "number", "minimum": 0.1, "maximum": int(n) + 1.7} for n in many[:999]}
    yield "999 bounded numbers", _schema({"properties": bounded | {"998": {"maximun": 1}}})
    yield "10,000 patterns", _schema({"patternProperties": {f"^k{n}$": {} for n in many[:10_000]}})
    cases = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]
    yield "2^40 cases", _schema({"allOf": cases})
    chain = {n: {"items": {"$ref": f"#/$defs/{int(n) + 1}"}} for n in many[:3000]}
    yield "3,000 references", _schema({"$ref": "#/$defs/0", "$defs": chain})
    yield "a costly regex", {"structured_outputs": {"regex": r"(\p{L}{1,9999}){9999}\b"}}
    rules = "".join(f"r{n} ::= r{n + 1} r{n + 1} | [a-z]\n" for n in range(6000))
    yield "6,000 rules", {"structured_outputs": {"grammar": f'root ::= r0\n{rules}r6000 ::= "a"'}}
    functions: list[dict[str, Any]] = [
        {"name": f"f{n}", "parameters": {"maxLength": n}} for n in range(127)
    ]
    functions.append({"name": "last", "parameters": {"maximun": 1}, "strict": True})
    yield "128 tools", {"tools": [{"type": "function", "function": f} for f in functions]}
    yield "190,000 empty parts", _said([{}] * 190_000)
    yield "16,000 parts", _said([{"type": "text", "text": "a word "}] * 16_000)
    calls = [{"function": {"name": "f"}}] * 16_000
    yield "16,000 calls", {"messages": [{"role": "assistant", "tool_calls": calls}]}
    yield "190,000 unknown fields", dict.fromkeys(many, 1)
    yield "190,000 biases", {"logit_bias": dict.fromkeys(many, 999)}
    yield "4,096 messages", {"messages": _said("word " * 190)["messages"] * 4096}
    yield "3.5 MB of text", _said("word " * 700_000)
    yield "190,000 characters", _said("語" * 190_000)
    yield "control tokens", _said("<|im_end|>" * 300_000)
    yield "1.3 million values", {"metadata": {"a": [[]] * 1_300_000}}


def _seconds(ask: Callable[[], Any]) -> float:
    start = time.perf_counter()
    ask().raise_for_status()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    with (
        running_server(parser.parse_args().bundle, "--no-record") as (url, _),
        connect(url) as client,
        ThreadPoolExecutor(3) as pool,
    ):
        probes = [lambda: client.get("/health"), lambda: client.post(CHAT, json=_SHORT)]
        usual = [statistics.median(_seconds(ask) for _ in range(9)) for ask in probes]
        print(f"alone: /health {usual[0]:.3f} s, a short request {usual[1]:.3f} s")
        print(f"{'longest extra wait, in s':24} status  refused in  /health  short request")
        for name, fields in costly_requests():
            body = json.dumps(_SHORT | {"user": "costly"} | fields, separators=(",", ":"))
            refusal = pool.submit(client.post, CHAT, content=body)

            def longest(
                ask: Callable[[], Any], is_over: Callable[[], bool] = refusal.done
            ) -> float:
                waits = [_seconds(ask)]
                while not is_over():
                    time.sleep(_PAUSE_S)
                    waits.append(_seconds(ask))
                return max(waits)

            waits = [a - b for a, b in zip(pool.map(longest, probes), usual, strict=True)]
            answer = refusal.result()
            figures = f"{answer.elapsed.total_seconds():11.2f} {waits[0]:8.2f} {waits[1]:14.2f}"
            print(f"{name:24} {answer.status_code:6} {figures}")


if __name__ == "__main__":
    main()
