"""The one logger. Children have no log of their own: they send their lines to the client."""

import logging

log = logging.getLogger("lockstep")
