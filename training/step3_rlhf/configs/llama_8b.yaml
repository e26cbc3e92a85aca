# For one node of eight 80 GB GPUs. Add --data_path.
actor_model_name_or_path: ../../output/llama_8b/sft
reward_model_name_or_path: ../../output/llama_8b/reward
output_dir: ../../output/llama_8b/rlhf
actor_zero_stage: 3
critic_zero_stage: 3
generation_batches: 4
missing_eos_penalty: 1.0
