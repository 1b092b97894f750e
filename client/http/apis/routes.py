"""The endpoints that generate and tokenize. An input worker does all the work on a body."""

import functools
from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response

from engine_wire.errors import InvalidRequestError

from ...input_server.jobs import MAX_UNKNOWN_FIELDS, NeedsFiles, NeedsRoom, Parse, Prepared, Result, Route
from ...server.messages import CheckQueue, Submit
from ...telemetry.log import log
from ..bodies import REQUEST_BYTES, read_body, while_connected
from ..budget import Holding
from ..downloads import Downloader
from ..input_pool import InputPool
from ..recording import current_exchange
from ..supervisor_link import SupervisorLink
from .chat.render import ChatRenderer
from .completions.render import CompletionRenderer
from .messages.render import MessagesRenderer
from .renderer import Names, Renderer
from .response import ApiResponse
from .responses.render import ResponsesRenderer

_GENERATING: dict[str, tuple[Route, type[Renderer]]] = {
    "/v1/completions": ("completions", CompletionRenderer),
    "/v1/chat/completions": ("chat", ChatRenderer),
    "/v1/responses": ("responses", ResponsesRenderer),
    "/v1/messages": ("messages", MessagesRenderer),
}
_COMPUTING: dict[str, Route] = {
    "/v1/responses/input_tokens": "count-responses",
    "/v1/messages/count_tokens": "count-messages",
    # Without the prefix in vLLM, and with it in Aphrodite.
    **dict.fromkeys(["/tokenize", "/v1/tokenize"], "tokenize"),
    **dict.fromkeys(["/detokenize", "/v1/detokenize"], "detokenize"),
}
STORED_PATHS = ("/v1/responses/{rest:path}", "/v1/conversations{rest:path}")


async def refuse_stored(_request: Request) -> Response:
    raise InvalidRequestError(
        "This server stores no responses or conversations. Send the whole conversation in `input`."
    )


class ApiRoutes:
    def __init__(self, link: SupervisorLink, pool: InputPool, downloader: Downloader, model_name: str) -> None:
        self._link = link
        self._pool = pool
        self._downloader = downloader
        self._model_name = model_name
        self._unknown_names: set[str] = set()

    def endpoints(self) -> dict[str, Callable[[Request], Awaitable[Response]]]:
        """Return the handlers by path. Each takes a POST."""
        generating = {path: functools.partial(self._generate, *each) for path, each in _GENERATING.items()}
        return generating | {path: functools.partial(self._compute, route) for path, route in _COMPUTING.items()}

    async def _generate(self, route: Route, renderer_type: type[Renderer], request: Request) -> Response:
        prepared, encoded = await self._process(request, route)
        assert isinstance(prepared, Prepared)
        self._log_unknown(prepared.unknown_fields)
        plan, holding, head = prepared.plan, request.state.holding, current_exchange.get().head
        await holding.take_soon(REQUEST_BYTES + len(encoded) + plan.num_prompt_bytes)
        names = Names(plan.params.adapter or self._model_name, head.id)
        renderer = renderer_type(plan, self._link.token_table, names)
        submit = Submit(holding.tenant, encoded, len(plan.prompts), prepared.num_bytes, head)
        return ApiResponse(self._link, submit, renderer)

    async def _compute(self, route: Route, request: Request) -> Response:
        _, body = await self._process(request, route)
        return Response(memoryview(body), media_type="application/json")

    async def _process(self, request: Request, route: Route) -> tuple[Result, bytearray]:
        """Read the body, and return a worker's result for it, with its attachment."""
        holding: Holding = request.state.holding
        body = await read_body(request, holding)
        fetched: dict[str, str | None] = {}
        files: list[bytes] = []
        has_room = False

        def make_job() -> Parse:
            view = self._link.view
            assert view.capacity is not None
            return Parse(route, view.capacity, view.adapters, view.is_queue_full and not has_room, fetched)

        async with while_connected(request.receive):
            while True:
                result, made = await self._pool.run(make_job, [body, *files], holding)
                if isinstance(result, NeedsRoom):
                    await self._link.ask(CheckQueue(holding.tenant, result.num_requests))
                    has_room = True
                elif isinstance(result, NeedsFiles):
                    fetched, files = await self._downloader.fetch(result.urls, holding)
                else:
                    return result, made[0]

    def _log_unknown(self, names: list[str]) -> None:
        """Log each unknown field once. `ascii` keeps newlines and escape sequences out of the log."""
        seen = self._unknown_names
        if new := [name for name in dict.fromkeys(names) if name not in seen][: MAX_UNKNOWN_FIELDS - len(seen)]:
            seen.update(new)
            log.warning("Ignoring unknown request fields: %s", ", ".join(map(ascii, new)))
