# GRPO on GSM8K, with a checked reward, no critic and no reference.
actor_model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
data_path: openai/gsm8k:main
output_dir: ../../output/grpo_gsm8k
system_prompt: Solve the problem step by step, and put the final number in \boxed{}.
reward_fn: numeric
advantage: grpo
num_samples_per_prompt: 8
generation_batches: 8
gradient_accumulation_steps: 8
max_prompt_seq_len: 512
max_answer_seq_len: 512
lr_scheduler_type: constant_with_warmup
eval_interval: 50
