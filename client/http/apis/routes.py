"""The completion, chat and tokenization endpoints. An input worker does all the work on a body."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response

from ...input_server.jobs import MAX_UNKNOWN_FIELDS, NeedsFiles, NeedsRoom, Parse, Prepared, Result, Route
from ...server.messages import CheckQueue, Submit
from ...telemetry.log import log
from ..bodies import REQUEST_BYTES, read_body, while_connected
from ..budget import Holding
from ..downloads import Downloader
from ..input_pool import InputPool
from ..supervisor_link import SupervisorLink
from .formats import ChatFormat, CompletionFormat, Format
from .response import ApiResponse


class ApiRoutes:
    def __init__(self, link: SupervisorLink, pool: InputPool, downloader: Downloader) -> None:
        self._link = link
        self._pool = pool
        self._downloader = downloader
        self._unknown_names: set[str] = set()

    def endpoints(self) -> dict[str, Callable[[Request], Awaitable[Response]]]:
        """Return the handlers by path. Each takes a POST."""
        return {
            "/v1/completions": self.completions,
            "/v1/chat/completions": self.chat_completions,
            # Without the prefix in vLLM, and with it in Aphrodite.
            **dict.fromkeys(["/tokenize", "/v1/tokenize"], self.tokenize),
            **dict.fromkeys(["/detokenize", "/v1/detokenize"], self.detokenize),
        }

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, "completions", CompletionFormat)

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(request, "chat", ChatFormat)

    async def tokenize(self, request: Request) -> Response:
        return await self._compute(request, "tokenize")

    async def detokenize(self, request: Request) -> Response:
        return await self._compute(request, "detokenize")

    async def _generate(self, request: Request, route: Route, format_type: type[Format]) -> Response:
        prepared, encoded = await self._process(request, route)
        assert isinstance(prepared, Prepared)
        self._log_unknown(prepared.unknown_fields)
        plan, holding = prepared.plan, request.state.holding
        await holding.take_soon(REQUEST_BYTES + len(encoded) + plan.num_prompt_bytes)
        formatter = format_type(plan, self._link.token_table)
        submit = Submit(holding.tenant, encoded, len(plan.prompts), prepared.num_bytes)
        return ApiResponse(self._link, submit, formatter, plan.params.adapter or prepared.model_name)

    async def _compute(self, request: Request, route: Route) -> Response:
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
