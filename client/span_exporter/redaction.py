"""Keeps a collector's credentials out of the SDK's warnings, which quote its URL and any malformed header."""

import os
import re
import urllib.parse

_HEADER_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "OTEL_EXPORTER_OTLP_HEADERS")
_REQUEST_TARGET = re.compile(r"(?<=url: )\S+")  # as urllib3 has encoded it


def redacted(text: str, url: urllib.parse.SplitResult) -> str:
    """Leave only the URL's scheme, host and port. Some collectors take their token in the path."""
    headers = [each.strip() for name in _HEADER_VARIABLES for each in os.environ.get(name, "").split(",")]
    private = [url.netloc.rpartition("@")[0], url.path.strip("/"), url.query, *headers]
    for each in sorted(filter(None, private), key=len, reverse=True):
        text = text.replace(each, "***")
    return _REQUEST_TARGET.sub("***", text)
