"""Kills a run at random moments, in the middle of a save too, and checks that the same command then finishes with
the weights of a run that was never broken.

python scripts/soak.py --kills 30 rlhf FLAGS
"""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=30)
    options, flags = parser.parse_known_args()
    rng, kills, in_saves = random.Random(0), 0, 0
    with tempfile.TemporaryDirectory() as root:
        unbroken, folder = Path(root) / "unbroken", Path(root) / "killed"
        finish(start(flags, unbroken))
        seconds = (unbroken / "tercet.json").stat().st_mtime - (unbroken / "config.yaml").stat().st_mtime
        while kills < options.kills:
            shutil.rmtree(folder, ignore_errors=True)
            process = start(flags, folder)
            time.sleep(rng.uniform(0, seconds))
            while kills % 3 == 0 and process.poll() is None and not is_saving(folder):
                time.sleep(0.0005)
            process.kill()
            process.wait()
            if (folder / "tercet.json").exists():
                continue  # too late
            kills, in_saves = kills + 1, in_saves + is_saving(folder)
            finish(start(flags, folder))
            if exports(folder) != exports(unbroken):
                sys.exit(f"After kill {kills}, the weights differ from the unbroken run's.")
            print(f"{kills} kills, {in_saves} in a save: the same weights", flush=True)


def start(flags, folder):
    """Returns once the run has claimed its folder, or has ended."""
    command = [sys.executable, "-m", "tercet", *flags, f"--output_dir={folder}", "--save_interval=1"]
    now = time.time()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None and not any(path.stat().st_mtime >= now for path in folder.glob("config.yaml")):
        time.sleep(0.01)
    return process


def finish(process):
    if process.wait():
        sys.exit(f"The run failed with status {process.returncode}.")


def is_saving(folder):
    return (folder / "checkpoints" / "partial").exists()


def exports(folder):
    files = [path for path in folder.rglob("*.safetensors") if "checkpoints" not in path.relative_to(folder).parts]
    return {path.relative_to(folder): path.read_bytes() for path in files}


if __name__ == "__main__":
    main()
