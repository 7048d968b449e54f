"""An OpenAI-compatible server on loopback, whose behaviour a test writes."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DEFAULT_SCORE = 6


class Call(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.case = json.JSONDecoder().raw_decode(self.body["messages"][-1]["content"])[0]
        self.candidate = self.case.get("candidate")
        self.kind = "verdict" if "candidate" in self.case else "summary"
        with self.server.lock:
            self.arrived = time.monotonic()
            self.server.calls.append(self)
            self.number, self.attempt = len(self.server.calls), self.server.candidates().count(self.candidate)
        with contextlib.suppress(ConnectionError):
            self.server.behave(self)

    def answer(self):
        self.grade() if self.kind == "verdict" else self.summarize()

    def summarize(self):
        """One finding, which cites the rows that scored under 7, or all that the reports to merge cite."""
        rows = [row["row"] for row in self.case.get("rows", []) if row.get("score", 0) < 7]
        rows += [row for report in self.case.get("reports", []) for finding in report for row in finding["rows"]]
        self.find({"kind": "failure", "title": "Low scores", "explanation": "These miss the point.", "rows": rows})

    def find(self, *findings, finish_reason="stop"):
        self.say(json.dumps({"findings": findings}), finish_reason)

    def grade(self):
        """The candidate's last word is its score, if it is one."""
        word = self.candidate.split()[-1]
        score = int(word) if word in map(str, range(1, 11)) else DEFAULT_SCORE
        self.say(json.dumps({"score": score, "reasoning": f"On {self.candidate}"}))

    def say(self, content, finish_reason="stop", **more):
        choice = {"message": {"role": "assistant", "content": content, **more}, "finish_reason": finish_reason}
        self.reply(200, json.dumps({"choices": [choice]}))

    def refuse(self, status, message="no", code=None, **headers):
        self.reply(status, json.dumps({"error": {"message": message, "code": code}}), **headers)

    def reply(self, status, text, **headers):
        self.send_response(status)
        for name, value in {"Content_Type": "application/json", "Content_Length": len(text), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(text.encode())

    def trickle(self):
        """Never silent for long, and never done."""
        self.send_response(200)
        self.end_headers()
        while not self.server.closing.wait(0.05):
            self.wfile.write(b" ")

    def log_message(self, *_):
        pass


class JudgeServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Call)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.calls, self.behave = [], Call.answer
        self.lock, self.closing = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def candidates(self):
        return [call.candidate for call in self.calls if call.kind == "verdict"]

    def count(self, kind):
        """Of the requests for a `verdict`, or for a `summary`."""
        return sum(call.kind == kind for call in self.calls)

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()
