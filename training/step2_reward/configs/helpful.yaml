# A reward model from people's preferences between dialogues. docs/learning.md says how to make the data.
# eval/accuracy should be near 0.69 at step 118, the last, where always picking the longer answer gets 0.63.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
data_path: ../../output/helpful/data/pairs.jsonl
eval_data_path: ../../output/helpful/data/pairs_held_out.jsonl
data_split: 0,1,0
output_dir: ../../output/helpful/reward
system_prompt: Be helpful.
max_seq_len: 256
lora_dim: 16
learning_rate: 3.0e-4
