"""Step 3: PPO. Read `loop.py` first; `experience.py` and `update.py` are its two halves."""
