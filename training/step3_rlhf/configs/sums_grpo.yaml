# GRPO on two-digit sums, with a checked reward. docs/learning.md says how to make the data, and what the model learns.
# eval/reward should go from about 0.07 to over 0.5 by step 20.
actor_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
data_path: ../../output/sums/data/prompts.jsonl
eval_data_path: ../../output/sums/data/prompts_held_out.jsonl
output_dir: ../../output/sums/grpo
system_prompt: Be brief.
reward_fn: numeric
max_answer_seq_len: 14
advantage: grpo
num_samples_per_prompt: 4
max_steps: 20
actor_learning_rate: 2.0e-5
