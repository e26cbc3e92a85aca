"""DPO, in place of steps 2 and 3. Run `python main.py --help` for the flags."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "src"))

from tercet.cli import main

if __name__ == "__main__":
    main(["dpo", *sys.argv[1:]])
