"""Entry point of the placer process."""

import os
import signal

from engine_proc.executor.ray.messages import FromPlacer, PlacerLaunch, ToPlacer
from engine_wire.errors import StartupError
from engine_wire.messages.client_messages import Failure
from engine_wire.system.processes import become_child
from engine_wire.transport.channel import Dialer

launch = become_child("lockstep-placer", PlacerLaunch)
channel: Dialer[FromPlacer, ToPlacer] = Dialer(launch.engine_address, ToPlacer)
os.chdir("/")  # Ray puts the working directory first in each actor's sys.path
try:
    from engine_proc.executor.ray.placer import Placer

    placer = Placer(launch, channel)
except ImportError as error:
    channel.send(Failure(f"Ranks cannot run on Ray: {error}. Install Lockstep with its extra `ray` on every host."))
except StartupError as error:
    channel.send(Failure(f"This host cannot be used: {error}."))
except Exception as error:
    advice = "Run `ray start` on this host first, with the same RAY_ADDRESS and RAY_AUTH_TOKEN."
    channel.send(Failure(f"Cannot join a Ray cluster ({str(error).strip()[:300]}). {advice}"))
else:
    placer.run()
signal.pause()  # until the engine has read the failure
