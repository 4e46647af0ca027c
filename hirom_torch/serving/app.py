"""The routes, and the server that listens for them."""

import asyncio
import json
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from starlette.requests import ClientDisconnect

from .. import __version__
from .._util.limits import REQUEST_BYTES
from .._util.progress import log
from ..errors import InputError
from ..inference.answers import Answerer
from ..inference.examples import made_up_rows
from ..model import HierarchicalClassifier
from .batching import Batcher
from .requests import Reader, reply_model

SMALL_BYTES = 20_000  # such a body is read at once, and is never refused for the room that others take
MOST_WAITING = 1_000
LARGEST_WAITING = 5  # the room for other bodies, in the largest that are allowed
BODY_SECONDS = 60
POLL_SECONDS = 0.1
STOP_SECONDS = 5
MOST_WARM_RANKS = 50  # more than a row's candidates
REFUSALS = {
    408: "The body came too slowly.",
    413: "The body is too large.",
    422: "A field is wrong, or past its limit.",
    503: "Too much is waiting, or the server is stopping. Try again.",
}


class Refusal(Exception):
    def __init__(self, status: int, message: str | None = None) -> None:
        super().__init__(message or REFUSALS[status])
        self.status = status


class WaitingRoom:
    """Bounds the requests that are being read or answered, and the memory of their bodies."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.bodies: dict[int, bytearray] = {}

    @contextmanager
    def seat(self) -> Iterator[bytearray]:
        if len(self.bodies) >= MOST_WAITING:
            raise Refusal(503)

        body = bytearray()
        self.bodies[id(body)] = body
        try:
            yield body
        finally:
            del self.bodies[id(body)]

    async def receive(self, request: Request, body: bytearray) -> None:
        self._check(int(request.headers.get("content-length", 0)), held=0)
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for part in request.stream():
                    self._check(len(body) + len(part), held=len(body))
                    body += part
        except TimeoutError:
            raise Refusal(408) from None

    def _check(self, size: int, held: int) -> None:
        if size > self.max_bytes:
            raise Refusal(413, f"the body is larger than {self.max_bytes:,} bytes; send fewer rows, or raise max_bytes")
        if size > SMALL_BYTES and sum(map(len, self.bodies.values())) - held + size > LARGEST_WAITING * self.max_bytes:
            raise Refusal(503)


def make_app(model: HierarchicalClassifier, max_bytes: int = REQUEST_BYTES) -> FastAPI:
    """An ASGI application to mount in one of your own.

    It has `POST /predict`, `GET /health`, `GET /labels` and `GET /openapi.json`.
    """
    hierarchy = model.hierarchy
    reader = Reader(model.eval())
    batcher, explainer = Batcher(reader), Batcher(reader)  # one row's explanation can take longer than many turns
    _warm_up(reader, batcher)
    room = WaitingRoom(max_bytes)
    app = FastAPI(docs_url=None, redoc_url=None)  # those pages would load scripts from elsewhere

    async def answer(request: Request) -> str:
        with room.seat() as body:
            await room.receive(request, body)
            is_small = len(body) <= SMALL_BYTES
            rows = reader.read(bytes(body)) if is_small else await asyncio.to_thread(reader.read, bytes(body))
            return await _while_connected((explainer if rows.explains else batcher).submit(rows), request)

    async def predict(request: Request) -> Response:
        try:
            return Response(await answer(request), media_type="application/json")
        except InputError as error:
            return _refusal(422, str(error), getattr(error, "location", ()))
        except Refusal as refusal:
            return _refusal(refusal.status, str(refusal))
        except ClientDisconnect:
            return _refusal(400, "the client has left")
        except asyncio.CancelledError:  # the time for stopping is over
            return _refusal(503, REFUSALS[503])

    @app.get("/health")
    async def health() -> Response:
        about = {"input": model.schema and model.schema.kind, "fields": reader.kinds, "labels": len(hierarchy)}
        decoding: dict[str, Any] = {
            "miss_cost": model.miss_cost,
            "precision": model.acceptance and model.acceptance.precision,
        }
        decoding |= {"confusion_costs": [[*pair, cost] for pair, cost in model.confusion_costs.items()]}
        return _json({"status": "ok", "version": __version__, **about, **decoding, "waiting": len(room.bodies)})

    @app.get("/labels")
    def labels() -> Response:
        pairs = zip(hierarchy.names, hierarchy.titles)
        listed = [{"label": name, "name": title, "parents": hierarchy.parents(name)} for name, title in pairs]
        return _json({"labels": listed})

    # A plain route, since FastAPI's own would read a body of any size, and takes longer than a small prediction.
    app.add_route("/predict", predict, ["POST"])
    app.openapi = cache(lambda: _openapi(app, reader))  # type: ignore[method-assign]
    return app


def serve(
    model: HierarchicalClassifier, host: str = "127.0.0.1", port: int = 8000, max_bytes: int = REQUEST_BYTES
) -> None:
    """Answer requests until the process is stopped. Port 0 takes any that is free."""
    config = uvicorn.Config(make_app(model, max_bytes), log_level="warning", timeout_graceful_shutdown=STOP_SECONDS)
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None

    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms for its second half
        log.info("Listening on http://%s:%d", f"[{host}]" if is_ipv6 else host, listener.getsockname()[1])
        uvicorn.Server(config).run([listener])


def _warm_up(reader: Reader, batcher: Batcher) -> None:
    """Kernels are compiled and libraries loaded by the first row, which so must not be a client's."""
    if reader.schema is not None:
        body = {"rows": made_up_rows(reader.kinds, reader.model.hierarchy), "top_k": MOST_WARM_RANKS}
        with suppress(Exception):  # a model may need what no made-up row has, such as scores that add up to 1
            batcher.submit(reader.read(json.dumps(body).encode())).result()


async def _while_connected(reply: Future[str], request: Request) -> str:
    waiting = asyncio.wrap_future(reply)
    try:
        while not (await asyncio.wait([waiting], timeout=POLL_SECONDS))[0]:
            if await request.is_disconnected():
                raise ClientDisconnect
        return waiting.result()
    finally:
        reply.cancel()


def _openapi(app: FastAPI, reader: Reader) -> dict[str, Any]:
    reply = reply_model(Answerer(reader.model).fields, Answerer(reader.model, top_k=1, explain=True).fields)
    schemas: dict[str, Any] = {}

    def content(model: Any) -> dict[str, Any]:
        schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas.update(schema.pop("$defs") | {model.__name__: schema})
        return {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}}}

    responses = {"200": {"description": "An answer for each row, in their order.", **content(reply)}}
    responses |= {str(status): {"description": text} for status, text in REFUSALS.items()}
    operation = {"summary": "Predict", "operationId": "predict", "responses": responses}

    found = get_openapi(title="hirom", version=__version__, routes=app.routes)
    found["paths"]["/predict"] = {
        "post": operation | {"requestBody": {"required": True, **content(reader.request_model)}}
    }
    return found | {"components": {"schemas": schemas}}


def _refusal(status: int, message: str, location: tuple[str | int, ...] = ()) -> Response:
    """In the form of FastAPI's own."""
    response = _json({"detail": [{"loc": ["body", *location], "msg": message}]}, status)
    if status == 503:
        response.headers["Retry-After"] = "1"
    return response


def _json(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")
