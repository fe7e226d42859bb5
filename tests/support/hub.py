"""A mock of the Hugging Face Hub on a loopback port, which serves one folder as one model."""

import contextlib
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

from huggingface_hub import close_session, constants, hf_api

NAME = "example/loop"
COMMIT, TAG = "c0" * 20, "v1"
LISTS_FILES = True  # some mirrors give files, but no list of them


def _entry(folder, path):
    name = path.relative_to(folder).as_posix()
    kind = "directory" if path.is_dir() else "file"
    return {"type": kind, "path": name, "rfilename": name, "size": path.stat().st_size, "oid": name}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, folder = urlsplit(self.path), self.server.folder
        route = unquote(url.path)
        is_file = route.startswith(f"/{NAME}/resolve/")
        token = self.server.token
        if is_file and token and self.headers["Authorization"] != f"Bearer {token}":
            self._send(401, b"", {"X-Error-Code": "GatedRepo"})
        elif re.search(rf"{NAME}/(resolve|tree|revision)/(?!main|{TAG}|{COMMIT})", route):
            self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in route and not LISTS_FILES:
            self._send(403, b"")
        elif is_file:
            self._send_file(folder / route.split("/", 5)[5])
        elif route.startswith(f"/api/models/{NAME}/tree/"):
            below = folder.joinpath(*route.split("/")[7:])
            paths = below.rglob("*") if "recursive=true" in url.query.lower() else below.glob("*")
            self._send(200, json.dumps([_entry(folder, path) for path in paths]).encode())
        elif route.startswith(f"/api/models/{NAME}"):
            files = [_entry(folder, path) for path in folder.rglob("*") if path.is_file()]
            self._send(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": files}).encode())
        else:
            self._send(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def _send_file(self, path):
        if not path.is_file():
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound"})
        content = path.read_bytes()
        headers = {"ETag": hashlib.sha1(content).hexdigest()}
        if span := self.headers["Range"]:
            first, last = span.removeprefix("bytes=").split("-")
            return self._send(206, content[int(first) : int(last or len(content)) + 1], headers)
        return self._send(200, content, headers)

    def _send(self, status, body, headers=None):
        self.send_response(status)
        common = {"Content-Length": len(body), "X-Repo-Commit": COMMIT}
        for key, value in (common | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_hub(folder, cache, token=None):
    """Yields the environment in which `NAME` means the folder. With a `token`, it is gated."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.token = folder, token
        threading.Thread(target=server.serve_forever).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HUB_CACHE": str(cache),
                "HF_HUB_OFFLINE": "0",
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
                "no_proxy": "127.0.0.1",
            }
        finally:
            server.shutdown()


@contextlib.contextmanager
def mock_hub_in_process(folder, cache, token=None):
    """For this process, whose `huggingface_hub` has already read its environment."""
    with mock_hub(folder, cache, token) as environment, contextlib.ExitStack() as stack:
        endpoint = environment["HF_ENDPOINT"]
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        stack.enter_context(mock.patch.dict(os.environ, environment))
        stack.enter_context(mock.patch.multiple(constants, **settings))
        stack.enter_context(mock.patch.object(hf_api.api, "endpoint", endpoint))
        stack.callback(close_session)
        close_session()  # The next one reads `no_proxy` anew.
        yield
