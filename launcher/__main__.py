"""Entry point of `python -m launcher` and `lockstep`. It keeps a user's modules from shadowing ours."""

import os
import sys
from importlib.machinery import PathFinder


def main() -> int:
    root = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    if not sys.flags.safe_path and sys.path[0] == os.getcwd() != root:  # `python -m` has put it there
        del sys.path[0]
    found = PathFinder.find_spec("client")
    if found and os.path.realpath(found.origin or "") != os.path.join(root, "client", "__init__.py"):  # on PYTHONPATH
        sys.path.insert(0, root)

    from launcher import cli

    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
