"""`python -m asyncdata`."""

import sys

from asyncdata.cli.main import main

sys.exit(main())
