"""The routes."""

import reprlib
import secrets
import time
from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from client.async_engine import AsyncEngine
from client.http.answer import Answer
from client.http.bodies import Order, chat_order, completion_order, read_fields
from client.http.config import ServerConfig
from client.http.errors import UnknownModelError, describe, json_response, respond_to_error
from client.http.formats import ChatFormat, CompletionFormat, Format
from engine_wire.errors import LockstepError, UnavailableError

Handler = Callable[[Request], Awaitable[Response]]

_RECOVERING = "The engine is recovering from a fault; requests wait. GET /incidents says what happened."


def create_app(engine: AsyncEngine, config: ServerConfig) -> Starlette:
    api = _Api(engine, config)
    routes = [
        Route("/health", api.health),
        Route("/live", api.live),
        Route("/status", api.guarded(api.status)),
        Route("/incidents", api.guarded(api.incidents)),
        Route("/incidents/{id}", api.guarded(api.incident)),
        Route("/stacks", api.guarded(api.stacks)),
        Route("/faults", api.guarded(api.faults), methods=["POST", "DELETE"]),
        Route("/v1/models", api.guarded(api.models)),
        Route("/v1/completions", api.guarded(api.completions), methods=["POST"]),
        Route("/v1/chat/completions", api.guarded(api.chat_completions), methods=["POST"]),
    ]
    handled = (LockstepError, HTTPException, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, respond_to_error))


class _Api:
    def __init__(self, engine: AsyncEngine, config: ServerConfig) -> None:
        self._engine = engine
        self._session = engine.session
        self._api_key = config.api_key
        self._model_name = config.served_model_name or engine.session.config.model
        self._created = int(time.time())

    def guarded(self, handler: Handler) -> Handler:
        async def check_key(request: Request) -> Response:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if self._api_key and not (
                scheme.lower() == "bearer" and secrets.compare_digest(key.encode("latin-1"), self._api_key.encode())
            ):
                raise HTTPException(401, "The API key is missing or wrong.", {"www-authenticate": "Bearer"})
            return await handler(request)

        return check_key

    async def health(self, _request: Request) -> Response:
        return self._probe(is_ok=self._session.state == "serving")

    async def live(self, _request: Request) -> Response:
        return self._probe(is_ok=self._session.state != "failed")

    async def status(self, _request: Request) -> Response:
        return json_response(await self._engine.status())

    async def incidents(self, _request: Request) -> Response:
        return json_response([incident.brief() for incident in self._session.incident_log.all()])

    async def incident(self, request: Request) -> Response:
        if incident := self._session.incident_log.find(request.path_params["id"]):
            return json_response(incident)
        raise HTTPException(404, "There is no such incident. GET /incidents lists them.")

    async def stacks(self, _request: Request) -> Response:
        return json_response(await self._engine.stacks())

    async def faults(self, request: Request) -> Response:
        if not self._session.config.enable_fault_injection:
            raise HTTPException(404, "Fault injection is off. It takes the flag --enable-fault-injection.")
        self._session.inject_fault(await read_fields(request) if request.method == "POST" else None)
        return json_response({"armed": request.method == "POST"})

    async def models(self, _request: Request) -> Response:
        model = {"id": self._model_name, "object": "model", "created": self._created, "owned_by": "lockstep"}
        return json_response({"object": "list", "data": [model | {"max_model_len": self._session.max_model_len}]})

    async def completions(self, request: Request) -> Response:
        return await self._answer(completion_order(await read_fields(request)), CompletionFormat())

    async def chat_completions(self, request: Request) -> Response:
        return await self._answer(chat_order(await read_fields(request)), ChatFormat())

    def _probe(self, *, is_ok: bool) -> Response:
        refusal = None if is_ok else self._session.refusal() or UnavailableError(_RECOVERING)
        return json_response(
            {"state": self._session.state} | (describe(refusal)[1] if refusal else {}), 200 if is_ok else 503
        )

    async def _answer(self, order: Order, form: Format) -> Response:
        if order.model and order.model != self._model_name:
            raise UnknownModelError(
                f"There is no model {reprlib.repr(order.model)}: use {self._model_name!r}.", "model"
            )
        if refusal := self._session.refusal():
            raise refusal
        return Answer(await self._engine.submit(order.prompts, order.params), order, form, self._model_name)
