"""Every route, and the middleware before them."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp

from client.async_engine import AsyncEngine
from client.http.caller_routes import CallerRoutes
from client.http.config import ServerConfig
from client.http.errors import respond_to_error
from client.http.metrics import Metrics
from client.http.middleware import KeyCheck, LingeringClose
from client.http.models import Models
from client.http.operator_routes import OperatorRoutes
from engine_wire.errors import LockstepError


def create_app(engine: AsyncEngine, config: ServerConfig) -> ASGIApp:
    models = Models(engine.session, config)
    operator, caller = OperatorRoutes(engine), CallerRoutes(engine.session, models)
    routes = [
        Route("/", operator.page),
        Route("/health", operator.health),
        Route("/live", operator.live),
        Route("/status", operator.status),
        Route("/metrics", Metrics(engine.session, models.base_name).respond),
        Route("/history", operator.history),
        Route("/incidents", operator.incidents),
        Route("/incidents/{id}", operator.incident),
        Route("/stacks", operator.stacks),
        Route("/faults", operator.faults, methods=["POST", "DELETE"]),
        Route("/v1/models", models.listing),
        Route("/v1/load_lora_adapter", models.load, methods=["POST"]),
        Route("/v1/unload_lora_adapter", models.unload, methods=["POST"]),
        Route("/v1/completions", caller.completions, methods=["POST"]),
        Route("/v1/chat/completions", caller.chat_completions, methods=["POST"]),
        # Without the prefix in vLLM, and with it in Aphrodite.
        *(Route(f"{prefix}/tokenize", caller.tokenize, methods=["POST"]) for prefix in ("", "/v1")),
        *(Route(f"{prefix}/detokenize", caller.detokenize, methods=["POST"]) for prefix in ("", "/v1")),
    ]
    handlers = dict.fromkeys((LockstepError, HTTPException, ClientDisconnect, Exception), respond_to_error)
    guards = [Middleware(KeyCheck, config.api_key)] if config.api_key else []
    app = Starlette(routes=routes, middleware=[Middleware(LingeringClose), *guards], exception_handlers=handlers)
    if not config.allowed_origins:
        return app
    return CORSMiddleware(
        app, config.allowed_origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["retry-after"]
    )
