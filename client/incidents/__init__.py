"""Incidents on the client: storage, reports, replay, and the validation of injected faults."""
