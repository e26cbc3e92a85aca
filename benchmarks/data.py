"""Times preparing rows for step 1, from nothing and then from the cache.

python benchmarks/data.py 100000 1000000
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

from run import execute

from tercet.tools import reviews

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

for count in map(int, sys.argv[1:]):
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), random.Random(0)
        with (folder / "rows.jsonl").open("w") as file:
            for number in range(count):
                rows = [row["messages"] for row in reviews.demonstrations(4, reviews.THINGS, rng)]
                question, answer = (" ".join(row[side]["content"] for row in rows) for side in (0, 1))
                turns = [{"role": "user", "content": f"{number}. {question}"}, {"role": "assistant", "content": answer}]
                print(json.dumps({"messages": turns}), file=file)
        flags = [f"--model_name_or_path={MODEL}", f"--data_path={file.name}", f"--data_output_path={folder}"]
        print(f"{count:,} rows, {Path(file.name).stat().st_size / 1e6:,.0f} MB")
        for title in ("first run", "second run"):
            command = [sys.executable, "-m", "tercet", "sft", *flags, f"--output_dir={folder / 'sft'}", "--dry_run"]
            before = sum(os.times()[2:4])
            seconds, resident = execute(command, folder)
            cpu = sum(os.times()[2:4]) - before
            print(
                f"  {title}: {seconds:.0f} s, {cpu:.0f} s of CPU, {resident:.2f} GiB in the largest process", flush=True
            )
