"""Stands in for llama.cpp's server, with fixed timings. Each start adds a line to its --model."""

import argparse
import http.server
import json
import sys
from pathlib import Path

TIMINGS = {"prompt_per_second": 250.0, "predicted_per_second": 40.0}


class Handler(http.server.BaseHTTPRequestHandler):
    is_loading = True

    def do_GET(self):
        status, Handler.is_loading = 503 if Handler.is_loading else 200, False
        self.reply(json.dumps({"data": [{"id": "stand-in"}]}), status)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        events = [{"choices": [{"delta": {"content": word}}]} for word in ("a", " b", " c")]
        events += [{"choices": [{"finish_reason": "stop"}], "usage": {"completion_tokens": 4}}]
        bodies = {
            "/completion": json.dumps({"timings": TIMINGS}),
            "/v1/chat/completions": "".join(f"data: {json.dumps(e)}\n\n" for e in events),
        }
        self.reply(bodies[self.path], 503 if Handler.is_loading else 200)

    def reply(self, body, status):
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(body.encode())


def main():
    if "--help" in sys.argv:
        print("usage", *sys.argv[1:])
        return
    parser = argparse.ArgumentParser()
    for flag in ("--model", "--host", "--port"):
        parser.add_argument(flag, required=True)
    arguments, _ = parser.parse_known_args()
    with Path(arguments.model).open("r+") as starts:
        starts.read()
        print(*sys.argv[1:], file=starts)
    http.server.HTTPServer((arguments.host, int(arguments.port)), Handler).serve_forever()


if __name__ == "__main__":
    main()
