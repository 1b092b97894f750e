"""Maps exceptions to HTTP statuses and to error bodies in OpenAI's or Anthropic's shape."""

from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from engine_wire.errors import (
    INTERNAL_ERROR,
    ContextLengthError,
    InvalidRequestError,
    LockstepError,
    QueueFullError,
    RequestFailedError,
    TooLargeError,
    UnavailableError,
    UnknownModelError,
)

_STATUSES: dict[type, tuple[int, str | None]] = {  # with OpenAI's codes; the nearest base class counts
    UnknownModelError: (404, "model_not_found"),
    ContextLengthError: (400, "context_length_exceeded"),
    TooLargeError: (413, None),
    InvalidRequestError: (400, None),
    QueueFullError: (429, "queue_full"),
    UnavailableError: (503, None),
    LockstepError: (500, None),
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


@dataclass(frozen=True)
class Error:
    """An exception as a caller is told of it."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None
    incident_id: str | None = None
    is_final: bool = False  # the same request would fail again

    @classmethod
    def of(cls, error: Exception) -> "Error":
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if not isinstance(error, LockstepError):
            return cls(500, INTERNAL_ERROR)
        status, code = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
        incident, is_final = error.incident, isinstance(error, InvalidRequestError | RequestFailedError)
        param = error.param if isinstance(error, InvalidRequestError) else None
        return cls(
            status, str(error), incident.kind if incident else code, param, incident.id if incident else None, is_final
        )

    def for_openai(self) -> dict[str, Any]:
        status = self.status
        kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code} | self._cause()
        }

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        # On this code, Anthropic's clients send the whole conversation instead.
        details = {"details": {"error_code": "thread_unsupported_request"}} if self.param == "thread" else {}
        return {"type": "error", "error": {"type": kind, "message": self.message} | details | self._cause()}

    def _cause(self) -> dict[str, str]:
        return {"incident": self.incident_id} if self.incident_id else {}


async def respond_to_error(request: Request, error: Exception) -> Response:
    described = Error.of(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if isinstance(error, RequestFailedError):
        headers["x-should-retry"] = "false"  # OpenAI's and Anthropic's packages would retry twice
    if isinstance(error, QueueFullError):
        headers["retry-after"] = "1"
    is_anthropic = "/v1/messages" in request.scope["path"]
    return json_response(
        described.for_anthropic() if is_anthropic else described.for_openai(), described.status, headers
    )
