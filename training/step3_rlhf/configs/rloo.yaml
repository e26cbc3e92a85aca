# RLOO: on-policy REINFORCE, with the other three answers as each one's baseline. Add --data_path.
actor_model_name_or_path: ../../output/sft
reward_model_name_or_path: ../../output/reward
output_dir: ../../output/rloo
loss_mode: gpg
advantage: rloo
loss_agg_mode: seq-mean-token-sum
num_samples_per_prompt: 4
generation_batches: 4
gradient_accumulation_steps: 4
