"""Runs a JSON list of command lines in one start of the ranks."""

import json
import sys

from tercet.cli import main

for arguments in json.loads(sys.argv[1]):
    main(arguments)
