# For four nodes of eight 80 GB GPUs, with the 8B recipe's reward model. Add --data_path.
# No GPU holds this actor whole, so it generates through DeepSpeed's rollout.
actor_model_name_or_path: ../../output/llama_70b/sft
reward_model_name_or_path: ../../output/llama_8b/reward
output_dir: ../../output/llama_70b/rlhf
actor_zero_stage: 3
critic_zero_stage: 3
actor_gradient_checkpointing: true
critic_gradient_checkpointing: true
per_device_generation_batch_size: 8
per_device_training_batch_size: 4
missing_eos_penalty: 1.0
