"""`python -m trainer_plugins` is the `trainer-plugins` command."""

import sys

from trainer_plugins.cli import main

if __name__ == "__main__":
    sys.exit(main())
