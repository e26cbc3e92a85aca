# One update per rollout, which needs no pass for old log-probs or values. Add --data_path.
actor_model_name_or_path: ../../output/sft
reward_model_name_or_path: ../../output/reward
output_dir: ../../output/shortcut
generation_batches: 4
gradient_accumulation_steps: 4
recompute_old_log_prob: false
missing_eos_penalty: 1.0
