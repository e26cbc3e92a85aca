# Follows the recipes of the same name in steps 1 and 2. Add --data_path.
actor_model_name_or_path: ../../output/smollm2/sft
reward_model_name_or_path: ../../output/smollm2/reward
output_dir: ../../output/smollm2/rlhf
max_prompt_seq_len: 256
max_answer_seq_len: 64
per_device_generation_batch_size: 8
per_device_training_batch_size: 8
actor_learning_rate: 1.0e-5
critic_learning_rate: 1.0e-5
