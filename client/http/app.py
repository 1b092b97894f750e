"""The ASGI app: the route table and the middleware stack."""

import functools

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp

from engine_wire.errors import LockstepError

from ..async_engine import AsyncEngine
from .access import HostCheck, KeyCheck, OriginCheck
from .addresses import is_loopback
from .apis.models import Models
from .apis.routes import ApiRoutes
from .config import ServerConfig
from .errors import respond_to_error
from .metrics import Metrics
from .middleware import Admission, LingeringClose, MergeSlashes
from .operator_routes import OperatorRoutes


def create_app(engine: AsyncEngine, config: ServerConfig, bound_address: str) -> ASGIApp:
    models = Models(engine.session, config)
    operator, api = OperatorRoutes(engine), ApiRoutes(engine.session, models)
    admitted = functools.partial(Route, methods=["POST"], middleware=[Middleware(Admission, engine.session)])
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
        admitted("/v1/completions", api.completions),
        admitted("/v1/chat/completions", api.chat_completions),
        # Without the prefix in vLLM, and with it in Aphrodite.
        *(admitted(f"{prefix}/tokenize", api.tokenize) for prefix in ("", "/v1")),
        *(admitted(f"{prefix}/detokenize", api.detokenize) for prefix in ("", "/v1")),
    ]
    handlers = dict.fromkeys((LockstepError, HTTPException, ClientDisconnect, Exception), respond_to_error)
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.router.redirect_slashes = False
    return LingeringClose(MergeSlashes(_guarded(app, config, bound_address)))


def _guarded(app: ASGIApp, config: ServerConfig, bound_address: str) -> ASGIApp:
    """Add access control; the last added runs first. CORS precedes the key check, as a preflight has no key."""
    if config.api_key:
        app = KeyCheck(app, config.api_key)
    if config.allowed_origins:
        app = CORSMiddleware(
            app, config.allowed_origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["retry-after"]
        )
    app = OriginCheck(app, config.allowed_origins or ())
    if config.allowed_hosts or (is_loopback(bound_address) and not config.api_key):
        app = HostCheck(app, [config.host, *(config.allowed_hosts or ())])
    return app
