"""Adds the X-Request-Id of an incident's requests, since the engine knows them only by its own ids."""

import json
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from engine_wire.faults.incidents import Incident

MAX_LISTED_IDS = 32  # every listing of incidents has them, and the status page polls that


def listed(http_ids: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, http_ids)))[-MAX_LISTED_IDS:]


def with_http_ids(incident: Incident, before: Incident | None, http_id_of: Callable[[str], str | None]) -> Incident:
    """`before` is the incident's earlier version, whose requests may have ended by now."""
    requests = before.requests if before else incident.requests
    requests = tuple(replace(each, http_id=each.http_id or http_id_of(each.request_id)) for each in requests)
    http_ids = incident.http_ids or listed(each.http_id for each in requests)
    incident = replace(incident, requests=requests, http_ids=http_ids)
    if incident.guilty_request and (guilty_id := http_id_of(incident.guilty_request)):
        summary = f"{incident.summary} Its X-Request-Id is {json.dumps(guilty_id)}."
        return replace(incident, guilty_http_id=guilty_id, summary=summary)
    return incident
