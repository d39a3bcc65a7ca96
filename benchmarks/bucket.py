"""An S3 server on the loopback address, which counts what it serves and can be made to fail."""

import contextlib
import dataclasses
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock


@dataclasses.dataclass
class Bucket:
    """`fault` may give a status to answer a request with, or "drop" to cut its body short."""

    fs: Any = None
    latency: float = 0
    fault: Callable[[dict[str, Any]], str | None] = lambda request: None
    sizes: list[int] = dataclasses.field(default_factory=list)
    busy: list[None] = dataclasses.field(default_factory=list)
    most_at_once: int = 0

    def reset(self) -> None:
        self.sizes, self.most_at_once, self.fault = [], 0, lambda request: None


@contextlib.contextmanager
def serve() -> Iterator[Bucket]:
    """It has one bucket, `s3://runs`."""
    import s3fs
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    moto, bucket, lock = DomainDispatcherApplication(create_backend_app), Bucket(), threading.Lock()

    def app(request: dict[str, Any], respond: Any) -> list[bytes]:
        bucket.busy.append(None)
        bucket.most_at_once = max(bucket.most_at_once, len(bucket.busy))
        time.sleep(bucket.latency)
        bucket.busy.pop()
        if (fault := bucket.fault(request)) not in (None, "drop"):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond(fault, [("Content-Length", "0")])
            return []
        with lock:
            body = b"".join(moto(request, respond))
        bucket.sizes.append(len(body))
        return [body[: len(body) // 2] if fault else body]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    with mock.patch.dict(os.environ, variables):
        s3fs.S3FileSystem.clear_instance_cache()
        bucket.fs = s3fs.S3FileSystem()
        bucket.fs.mkdir("runs")
        try:
            yield bucket
        finally:
            server.shutdown()
