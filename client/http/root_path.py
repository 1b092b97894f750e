"""Serves every route under --root-path as well, so that it makes no difference whether a proxy strips the prefix."""

from collections.abc import Sequence
from dataclasses import dataclass

from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send


@dataclass
class StripRootPath:
    """Runs before anything that looks at the path. A route's own path is left alone, as under the prefix /v1."""

    app: ASGIApp
    prefix: str  # empty, or with a slash at its start and none at its end
    routes: Sequence[Route]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        has_prefix = self.prefix and f"{path}/".startswith(f"{self.prefix}/")
        if has_prefix and not any(each.path_regex.match(path) for each in self.routes):
            scope = {**scope, "path": path.removeprefix(self.prefix) or "/"}
        await self.app(scope, receive, send)
