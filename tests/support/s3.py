"""An S3 server of our own, which can be told to refuse requests."""

import contextlib
import logging
import threading

import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response, serving

_DENIED = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class Server:
    def __init__(self):
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._refuses = lambda request: False
        self._server = serving.make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.endpoint = f"127.0.0.1:{self._server.port}"

    @contextlib.contextmanager
    def refusing(self, refuses):
        before, self._refuses = self._refuses, refuses
        try:
            yield
        finally:
            self._refuses = before

    def _answer(self, environ, start):
        if self._refuses(request := Request(environ)):
            request.get_data()
            return Response(_DENIED, 403, content_type="application/xml")(environ, start)
        return self._moto(environ, start)

    @contextlib.contextmanager
    def running(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        with pytest.MonkeyPatch.context() as patch:
            # Nothing may go looking for credentials, or a region, anywhere else.
            for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
                patch.setenv(name, "test")
            patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
            patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            patch.setenv("NO_PROXY", "127.0.0.1")
            (thread := threading.Thread(target=self._server.serve_forever)).start()
            try:
                yield self
            finally:
                self._server.shutdown()
                thread.join()


def is_copy(request):
    return "x-amz-copy-source" in request.headers
