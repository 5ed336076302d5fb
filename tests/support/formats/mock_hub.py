"""A model hub of our own on the loopback interface, which serves one folder and fails as it is told to."""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

COMMIT = "a" * 40
NAME = "someone/model"


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer(with_body=False)

    def do_GET(self):
        self._answer(with_body=True)

    def _answer(self, with_body):
        filename = self.path.partition("?")[0].rpartition("/")[2]
        path, fault = self.server.folder / filename, self.server.faults.get(filename)
        data, status, headers = b"", 200, {"X-Repo-Commit": COMMIT}
        if isinstance(fault, int):
            status = fault
        elif not path.is_file():
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        else:
            data = path.read_bytes()
            headers["ETag"] = f'"{hashlib.sha1(data).hexdigest()}"'
            if self.headers["Range"] and fault != "no ranges":
                first, last = self.headers["Range"].removeprefix("bytes=").split("-")
                status, size, data = 206, len(data), data[int(first) : int(last or len(data)) + 1]
                headers["Content-Range"] = f"bytes {first}-{int(first) + len(data) - 1}/{size}"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if with_body and fault != "drops":
            self.server.requests.append(filename)
            with contextlib.suppress(ConnectionError):
                self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_hub(folder, cache, monkeypatch):
    """Serve `folder` as `NAME`. The server's `faults` maps a file to an HTTP status, "drops" or "no ranges"."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.faults, server.requests = folder, {}, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        # The client waits between its attempts.
        monkeypatch.setattr("time.sleep", lambda _: None)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
