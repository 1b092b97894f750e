import os
import sys

# `python -m` puts the working directory first, where a user's client.py or workers.py would shadow ours.
if not sys.flags.safe_path and sys.path[0] == os.getcwd() != os.path.dirname(
    os.path.dirname(os.path.realpath(__file__))
):
    del sys.path[0]

from launcher.cli import main

sys.exit(main())
