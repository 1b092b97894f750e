"""OpenTelemetry collectors on loopback, which keep the spans that they are sent."""

import contextlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from tests.support.servers import wait_for


def attributes_of(item):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in item.attributes}


class Collector(services.TraceServiceServicer):
    def __init__(self):
        self.endpoint = None
        self.resources, self.spans = [], []

    def Export(self, request, context=None):
        for resource in request.resource_spans:
            self.resources.append(attributes_of(resource.resource))
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return messages.ExportTraceServiceResponse()

    def find(self, request_id):
        return [span for span in self.spans if attributes_of(span)["gen_ai.request.id"] == request_id]

    def span(self, request_id):
        [span] = wait_for(lambda: self.find(request_id), 60)
        return span


@contextlib.contextmanager
def grpc_collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(collector, server)
    collector.endpoint = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield collector
    finally:
        server.stop(None).wait()


@contextlib.contextmanager
def http_collector():
    collector = Collector()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                collector.Export(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        collector.endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield collector
        finally:
            server.shutdown()
