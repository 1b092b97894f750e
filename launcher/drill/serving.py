"""The drill's server process: the usual server, tied to the drill's lifetime and logging to its file."""

import os
import resource
import sys

import msgspec

from client import LockstepError
from client.server.main import serve
from client.supervisor.supervisor import Supervisor
from client.telemetry.log import log
from engine_wire.system.processes import become_child
from launcher.downloads import log_downloads
from launcher.drill.server import ServerLaunch
from launcher.logs import LogConfig, set_up_logging

launch = become_child("lockstep-drill", ServerLaunch)
for fd in (1, 2):
    os.dup2(launch.log_fd, fd)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a deliberate crash needs no core file
set_up_logging(LogConfig(log_format="json"))
try:
    supervisor = Supervisor(msgspec.structs.asdict(launch.engine))
    log_downloads(launch.engine, lambda: supervisor.state != "starting")
    serve(supervisor, launch.server)
except LockstepError as error:
    log.error("%s", error)
    sys.exit(1)
