"""`python -m asyncdata`."""

import sys

from asyncdata.cli import main

sys.exit(main())
