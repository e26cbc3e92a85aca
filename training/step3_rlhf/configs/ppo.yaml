# Classic PPO: each rollout feeds two epochs of four minibatches. Add --data_path.
actor_model_name_or_path: ../../output/sft
reward_model_name_or_path: ../../output/reward
output_dir: ../../output/ppo
generation_batches: 4
ppo_epochs: 2
missing_eos_penalty: 1.0
