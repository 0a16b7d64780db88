"""Stands in for vLLM's server where starting, stopping or its pace is what matters. It writes only the token 40."""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--host")
parser.add_argument("--port", type=int)
parser.add_argument("--step", type=float, default=0.02, help="seconds from one token to the next")
parser.add_argument("--record", default=os.devnull, help="gets a line of JSON for the start and for each request")
parser.add_argument("--fail", default="", help="exit with this error, if --enable-lora is given")
parser.add_argument("--max-rank", type=int, default=512, help="exit with an error if --max-lora-rank is higher")
parser.add_argument("--max-lora-rank", type=int, default=0)
options, others = parser.parse_known_args()


def record(**entry):
    with open(options.record, "a") as file:
        print(json.dumps(entry), file=file)


class Handler(BaseHTTPRequestHandler):
    broken = False  # as when vLLM's engine core has died

    def do_GET(self):
        if Handler.broken:
            return self.send_error(503)
        self.send_body("application/json", json.dumps({"data": [{"id": "base", "max_model_len": 2048}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert self.headers["Authorization"] == f"Bearer {os.environ['VLLM_API_KEY']}"
        record(path=self.path, body=body)
        Handler.broken |= body.get("max_tokens") == 666
        if Handler.broken:
            return self.send_error(500)
        if not body.get("stream"):
            return self.send_body("application/json", json.dumps({"choices": [{}]}))
        self.send_body("text/event-stream", "")
        began, total = time.monotonic(), body["max_tokens"]
        with suppress(ConnectionError):
            for count in range(1, total + 1):
                time.sleep(max(0, began + count * options.step - time.monotonic()))
                choice = {"token_ids": [40], "finish_reason": "length" if count == total else None}
                chunk = {"choices": [choice], "usage": {"completion_tokens": count}}
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def send_body(self, kind, text):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())


if __name__ == "__main__":
    if options.fail and "--enable-lora" in others:
        sys.exit(f"ValueError: {options.fail}")
    if options.max_lora_rank > options.max_rank:
        sys.exit("ValueError: No memory for that rank")
    worker = subprocess.Popen(["sleep", "600"])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    record(pids=[os.getpid(), worker.pid], arguments=" ".join(sys.argv[1:]), gpus=visible)
    ThreadingHTTPServer.request_queue_size = 256
    ThreadingHTTPServer((options.host, options.port), Handler).serve_forever()
