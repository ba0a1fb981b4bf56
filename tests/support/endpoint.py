"""A stand-in on loopback for a server that speaks OpenAI's API."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serve_mock_endpoint(answer, headers=None):
    """Yields its address and the requests it got. `answer` turns a prompt into a reply, an error
    status, a dict of choice fields, or None for a filtered one. `headers` are added to every response."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"headers": {name.lower(): value for name, value in self.headers.items()}})
            reply = answer(prompt := body.get("prompt") or body["messages"][-1]["content"])
            choice = {"finish_reason": "content_filter" if reply is None else "stop"}
            choice |= reply if isinstance(reply, dict) else {"text": reply}
            choice["message"] = {"content": choice["text"]}
            is_error = isinstance(reply, int)
            content = {"error": {"message": prompt}} if is_error else {"choices": [choice]}
            self.send_response(reply if is_error else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            for name, value in (headers or {}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", requests
        server.shutdown()
