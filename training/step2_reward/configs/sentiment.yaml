# The reward model of step 3's recipe of the same name. docs/learning.md says how to make the data.
# train/loss should be near 0.2 by step 40, and eval/accuracy near 0.94 at step 100, the last.
model_name_or_path: distilbert/distilgpt2
data_path: ../../output/sentiment/data/pairs.jsonl
eval_data_path: ../../output/sentiment/data/pairs_held_out.jsonl
data_split: 0,1,0
output_dir: ../../output/sentiment/reward
learning_rate: 1.0e-4
