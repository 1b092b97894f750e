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
from engine_wire.options.config import EngineConfig

from ..server.config import ServerConfig
from .access import HostCheck, KeyCheck, OriginCheck
from .addresses import is_loopback
from .apis.models import Models, show_version
from .apis.routes import STORED_PATHS, ApiRoutes, refuse_stored
from .budget import Budget
from .downloads import Downloader
from .errors import respond_to_error
from .input_pool import InputPool
from .middleware import Admission, Budgeted, LingeringClose, MergeSlashes
from .operator_routes import OperatorRoutes
from .recording import ID_HEADERS, Recorded, noting_errors
from .root_path import StripRootPath
from .shared_reads import SharedReads
from .supervisor_link import SupervisorLink


def create_app(
    link: SupervisorLink,
    pool: InputPool,
    budget: Budget,
    engine: EngineConfig,
    config: ServerConfig,
    bound_address: str,
) -> ASGIApp:
    model_names, reads = config.model_names(engine), SharedReads(link)
    models = Models(link, reads, model_names, may_change=config.allow_runtime_lora_updating)
    operator = OperatorRoutes(link, reads, engine)
    api = ApiRoutes(link, pool, Downloader(engine.allowed_media_domains or ()), model_names[0])
    admitted = functools.partial(Route, methods=["POST"], middleware=[Middleware(Admission, link)])
    routes = [
        Route("/", operator.page),
        Route("/health", operator.health),
        Route("/live", operator.live),
        Route("/status", operator.status),
        Route("/metrics", operator.metrics),
        Route("/history", operator.history),
        Route("/incidents", operator.incidents),
        Route("/incidents/{id}", operator.incident),
        Route("/stacks", operator.stacks),
        Route("/faults", operator.faults, methods=["POST", "DELETE"]),
        Route("/v1/models", models.listing),
        Route("/v1/models/{id:path}", models.retrieve),
        Route("/version", show_version),
        Route("/v1/load_lora_adapter", models.load, methods=["POST"]),
        Route("/v1/unload_lora_adapter", models.unload, methods=["POST"]),
        *(admitted(path, endpoint) for path, endpoint in api.endpoints().items()),
        *(Route(path, refuse_stored, methods=["GET", "POST", "DELETE"]) for path in STORED_PATHS),
    ]
    handlers = dict.fromkeys(
        (LockstepError, HTTPException, ClientDisconnect, Exception), noting_errors(respond_to_error)
    )
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.router.redirect_slashes = False
    recorded = Recorded(guarded(Budgeted(app, budget), config, bound_address), routes, link.report)
    return LingeringClose(MergeSlashes(StripRootPath(recorded, config.path_prefix, routes)))


def guarded(app: ASGIApp, config: ServerConfig, bound_address: str) -> ASGIApp:
    """Add access control; the last added runs first. CORS precedes the key check, as a preflight has no key."""
    if config.api_key:
        app = KeyCheck(app, config.api_key)
    if config.allowed_origins:
        app = CORSMiddleware(
            app,
            config.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["retry-after", *ID_HEADERS],
        )
    app = OriginCheck(app, config.allowed_origins or ())
    if config.allowed_hosts or (is_loopback(bound_address) and not config.api_key):
        app = HostCheck(app, [config.host, *(config.allowed_hosts or ())])
    return app
