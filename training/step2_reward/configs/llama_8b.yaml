# For one node of eight 80 GB GPUs. Add --data_path.
model_name_or_path: ../../output/llama_8b/sft
output_dir: ../../output/llama_8b/reward
per_device_train_batch_size: 8
