"""`python -m openmmfalcon` is the `openmmfalcon` command."""

import sys

from openmmfalcon.cli.main import main

sys.exit(main())
