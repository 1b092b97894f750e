"""The entry point of the span exporter."""

from engine_wire.system.processes import become_child, importing

from .messages import ExporterLaunch

launch = become_child("lockstep-spans", ExporterLaunch)
with importing():
    from .exporter import export_spans

export_spans(launch)
