# The three steps and the comparison, for a model small enough for a CPU. One file of preference pairs serves all:
#   tercet pipeline --config training/pipeline.yaml --data_path pairs.jsonl
# A key at the top goes to every step that has such a flag. A key in a section goes to that step alone.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
output_dir: output/smollm2
max_seq_len: 512
per_device_train_batch_size: 8

sft:
  learning_rate: 1.0e-4

reward:
  learning_rate: 3.0e-5

rlhf:
  max_prompt_seq_len: 256
  max_answer_seq_len: 64
  per_device_generation_batch_size: 8
  per_device_training_batch_size: 8
  actor_learning_rate: 1.0e-5
  critic_learning_rate: 1.0e-5

# It has step 3's judges, lengths and sampling unless it names its own.
compare:
  max_prompts: 128
