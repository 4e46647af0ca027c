"""The routes, and the server that listens for them."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from .. import __version__
from .._util.limits import REQUEST_BYTES
from .._util.progress import log
from ..errors import InputError
from ..inference.answers import Answerer
from ..inference.files import schema_of
from ..model import HierarchicalClassifier
from .requests import fields_of, parse


def make_app(model: HierarchicalClassifier, max_bytes: int = REQUEST_BYTES) -> FastAPI:
    """An ASGI application with `POST /predict`, `GET /health` and `GET /labels`, to mount in one of your own."""
    schema = schema_of(model)
    hierarchy = model.hierarchy
    app = FastAPI(openapi_url=None)  # its documentation pages would load scripts from elsewhere
    worker = ThreadPoolExecutor(1)  # one request at a time bounds the memory, and /health still answers

    def answer(body: bytes) -> Response:
        try:
            ids, inputs, options = parse(body, model, schema)
            records = Answerer(model, **options)(inputs)
        except InputError as error:
            return _refusal(422, str(error), getattr(error, "place", ()))
        return _json({"rows": [{"id": row_id, **record} for row_id, record in zip(ids, records)]})

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        try:
            body = await _body(request, max_bytes)
        except ClientDisconnect:
            return _refusal(400, "the body broke off")

        if body is None:
            return _refusal(413, f"the body is larger than {max_bytes:,} bytes; send fewer rows, or raise max_bytes")
        return await asyncio.get_running_loop().run_in_executor(worker, answer, body)

    @app.get("/health")
    async def health() -> Response:
        about = {"input": schema.kind, "fields": fields_of(schema), "labels": len(hierarchy)}
        decoding = {"miss_cost": model.miss_cost, "precision": model.acceptance and model.acceptance.precision}
        return _json({"status": "ok", "version": __version__, **about, **decoding})

    @app.get("/labels")
    def labels() -> Response:
        pairs = zip(hierarchy.names, hierarchy.titles)
        listed = [{"label": name, "name": title, "parents": hierarchy.parents(name)} for name, title in pairs]
        return _json({"labels": listed})

    return app


def serve(
    model: HierarchicalClassifier, host: str = "127.0.0.1", port: int = 8000, max_bytes: int = REQUEST_BYTES
) -> None:
    """Answer requests until the process is stopped. Port 0 takes any that is free."""
    app = make_app(model, max_bytes)
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None

    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms for its second half
        log.info("Listening on http://%s:%d", f"[{host}]" if is_ipv6 else host, listener.getsockname()[1])
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


async def _body(request: Request, max_bytes: int) -> bytes | None:
    """None as soon as it is known to be too large."""
    if int(request.headers.get("content-length", 0)) > max_bytes:
        return None

    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > max_bytes:
            return None
    return bytes(body)


def _refusal(status: int, message: str, place: tuple[str | int, ...] = ()) -> Response:
    """In the form of FastAPI's own."""
    return _json({"detail": [{"loc": ["body", *place], "msg": message}]}, status)


def _json(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")
