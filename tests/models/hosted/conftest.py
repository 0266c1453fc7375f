"""A loopback server that implements the OpenAI and Anthropic protocols and returns scripted responses."""

import json
import os
import socket
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from insidellms_ray.registry import model_registry


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_headers.append(str(self.headers))
        self.write_response(200, {"data": []})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.request_headers.append(str(self.headers))
        self.server.requests.append(body)
        response = self.server.respond(body)
        if isinstance(response, str):
            response = (
                200,
                self.server.build_completion(response, anthropic=self.path.endswith("/messages")),
            )
        with suppress(OSError):  # The client may have timed out.
            self.write_response(*response)

    def write_response(self, status, body, headers=None):
        payload = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if isinstance(body, str) else "application/json")
        self.send_header("Content-Length", str(len(payload)))
        for name, value in (headers or {"Retry-After-Ms": "1"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *args):
        pass


class ScriptedServer(ThreadingHTTPServer):
    """`respond` maps a request body to a reply text, or to a tuple of status, body and optional headers."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.request_headers = [], []
        self.respond = lambda body: "Hello."

    def set_responses(self, *responses):
        """Return `responses` in order, and then repeat the last one."""
        self.respond = lambda body: responses[min(len(self.requests), len(responses)) - 1]

    @staticmethod
    def build_completion(content, finish_reason=None, anthropic=False, **message):
        if anthropic:
            return {
                "content": [{"type": "text", "text": content}] if content else [],
                "stop_reason": finish_reason or "end_turn",
                "usage": {"input_tokens": 7, "output_tokens": 3},
            }
        choice = {"message": {"content": content, **message}, "finish_reason": finish_reason or "stop"}
        return {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}


@pytest.fixture
def start_server():
    with ExitStack() as stack:

        def start_server():
            server = stack.enter_context(ScriptedServer())
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start_server


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def api_key():
    return "sk-test-0123456789abcdef"


@pytest.fixture
def make_model(server, api_key):
    def make_model(model_type="openai", **args):
        defaults = {"model_name": "m", "base_url": server.url, "api_key": api_key}
        return model_registry.get(model_type, **defaults | args)

    return make_model


@pytest.fixture(params=["openai", "anthropic"])
def vendor(request):
    return request.param


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(autouse=True)
def clear_vendor_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "OPENROUTER_", "OLLAMA_", "VLLM_")):
            monkeypatch.delenv(name)
