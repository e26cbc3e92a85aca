# GSPO: group advantages, and a ratio per sequence over four minibatches. Add --data_path.
actor_model_name_or_path: ../../output/sft
reward_model_name_or_path: ../../output/reward
output_dir: ../../output/gspo
loss_mode: gspo
advantage: grpo
num_samples_per_prompt: 8
generation_batches: 8
gradient_accumulation_steps: 2
