"""The process that sends spans to an OpenTelemetry collector, so that no exporter or collector holds up serving."""
