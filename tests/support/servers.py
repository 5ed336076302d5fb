"""A llama.cpp and an Ollama server of our own, on the loopback interface."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.support.commands import free_port

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on PATH")
needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not on PATH")


@contextlib.contextmanager
def _serving(command, port, log_path, ready_route, env=None):
    opener = build_opener(ProxyHandler({}))

    def post(route, **body):
        request = Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode() if body else None)
        try:
            with opener.open(request, timeout=120) as response:
                return json.load(response)
        except HTTPError as error:
            error.add_note(error.read().decode())
            raise

    with (
        log_path.open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=env, start_new_session=True) as server,
    ):
        try:
            while True:
                assert server.poll() is None, log_path.read_text()
                with contextlib.suppress(OSError):
                    post(ready_route)
                    break
                time.sleep(0.05)
            yield post
        finally:
            # Ollama runs each model in a child process.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def llama_server(path):
    """A function that posts to a server of this GGUF file."""
    port = free_port()
    command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port), "-c", "2048", "-t", "1"]
    return _serving([*command, "--jinja"], port, path.with_suffix(".log"), "health")


def llama_cpp_prompt(post, **request):
    """The tokens that llama.cpp gives the model for a chat request."""
    return post("tokenize", content=post("apply-template", **request)["prompt"], add_special=True)["tokens"]


class Ollama:
    def __init__(self, post, env):
        self.post, self._env = post, env

    def create(self, modelfile):
        """Make the model that `chat` talks to."""
        command = ["ollama", "create", "tuned", "-f", modelfile]
        created = subprocess.run(command, env=self._env, capture_output=True, text=True, check=False)
        assert created.returncode == 0, created.stderr

    def chat(self, messages, tokens=1, **request):
        options = {"num_predict": tokens, "temperature": 0, "repeat_penalty": 1, "num_thread": 1}
        return self.post("api/chat", model="tuned", messages=messages, stream=False, options=options, **request)

    def prompt(self, messages, **request):
        return self.chat(messages, _debug_render_only=True, **request)["_debug_info"]["rendered_template"]


@contextlib.contextmanager
def ollama_server(home):
    port = free_port()
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}
    with _serving(["ollama", "serve"], port, home / "ollama.log", "api/version", env) as post:
        yield Ollama(post, env)
