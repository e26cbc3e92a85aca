# PPO on two-digit sums, with a checked reward. docs/learning.md says how to make the data, and what the model learns.
# eval/reward should go from about 0.07 to about 0.5 by step 16. The critic starts from the actor, with a zero head.
actor_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
data_path: ../../output/sums/data/prompts.jsonl
eval_data_path: ../../output/sums/data/prompts_held_out.jsonl
output_dir: ../../output/sums/ppo
system_prompt: Be brief.
reward_fn: numeric
max_answer_seq_len: 14
max_steps: 16
actor_learning_rate: 2.0e-5
critic_learning_rate: 2.0e-5
