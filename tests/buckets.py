"""Fixtures for URLs: a real S3 API on loopback, and fsspec's in-memory file system."""

import os
import threading
import uuid

import fsspec
import pytest


class Bucket:
    """moto's S3 server. It notes each request, and fails those that ``fails`` picks."""

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import WSGIRequestHandler, make_server

        self.requests, self.fails = [], lambda method, path: None
        self._app = DomainDispatcherApplication(create_backend_app)
        quiet = type("Quiet", (WSGIRequestHandler,), {"log": lambda *args: None})
        self.server = make_server("127.0.0.1", 0, self._serve, threaded=True, request_handler=quiet)
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def _serve(self, request, respond):
        method, path = request["REQUEST_METHOD"], request["PATH_INFO"]
        if failure := self.fails(method, path):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond(failure[0], [])
            return [f"<Error><Code>{failure[1]}</Code><Message>injected</Message></Error>".encode()]
        body = b"".join(self._app(request, respond))
        self.requests.append((method, len(body)))
        return [body]


@pytest.fixture(scope="module")
def server():
    bucket = Bucket()
    options = {"endpoint_url": f"http://127.0.0.1:{bucket.server.port}", "key": "test", "secret": "test"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(fsspec.config.conf, "s3", options)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_PROXY", "127.0.0.1")
        yield bucket
    bucket.server.shutdown()


@pytest.fixture
def s3(server):
    server.fails = lambda method, path: None
    fsspec.filesystem("s3").mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


@pytest.fixture(params=["s3", "memory"])
def url(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield request.getfixturevalue("s3") if request.param == "s3" else f"memory://{uuid.uuid4().hex}"
    assert not os.listdir()
