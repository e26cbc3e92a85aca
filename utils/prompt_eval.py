"""Compare models on held-out prompts. Run `python prompt_eval.py --help` for the flags."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from tercet.cli import main

if __name__ == "__main__":
    main(["compare", *sys.argv[1:]])
