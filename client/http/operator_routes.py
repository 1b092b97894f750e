"""The operator's endpoints: health probes, status, incidents and fault injection."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from engine_wire.errors import InvalidRequestError, UnavailableError

from ..async_engine import AsyncEngine
from .apis.aliases import Fields
from .bodies import parse_body, read_body
from .errors import describe, json_response
from .page import status_page

_RECOVERING = "The engine is recovering from a fault; requests wait. GET /incidents says what happened."


class OperatorRoutes:
    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine
        self._session = engine.session
        self._page = status_page()

    async def page(self, _request: Request) -> Response:
        return HTMLResponse(self._page.html, headers=self._page.headers)

    async def health(self, _request: Request) -> Response:
        return self._probe(is_ok=self._session.state == "serving")

    async def live(self, _request: Request) -> Response:
        return self._probe(is_ok=self._session.state != "failed")

    async def status(self, _request: Request) -> Response:
        return json_response(await self._engine.status())

    async def history(self, request: Request) -> Response:
        try:
            after = float(request.query_params.get("after", 0))
        except ValueError:
            raise InvalidRequestError("after must be a Unix time, in seconds", "after") from None
        return json_response(self._session.telemetry.history.after(after))

    async def incidents(self, _request: Request) -> Response:
        return json_response([incident.brief() for incident in self._session.incident_store.all()])

    async def incident(self, request: Request) -> Response:
        if incident := self._session.incident_store.find(request.path_params["id"]):
            return json_response(incident)
        raise HTTPException(404, "There is no such incident. GET /incidents lists them.")

    async def stacks(self, _request: Request) -> Response:
        return json_response(await self._engine.stacks())

    async def faults(self, request: Request) -> Response:
        if not self._session.config.enable_fault_injection:
            raise HTTPException(404, "Fault injection is off. It takes the flag --enable-fault-injection.")
        is_post = request.method == "POST"
        self._session.inject_fault(Fields(parse_body(await read_body(request))).values if is_post else None)
        return json_response({"armed": is_post})

    def _probe(self, *, is_ok: bool) -> Response:
        error = None if is_ok else self._session.rejection() or UnavailableError(_RECOVERING)
        body = {"state": self._session.state} | (describe(error)[1] if error else {})
        return json_response(body, 200 if is_ok else 503)
