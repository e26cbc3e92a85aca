# For one node of eight 80 GB GPUs. Add --data_path.
model_name_or_path: meta-llama/Llama-3.1-8B
output_dir: ../../output/llama_8b/sft
per_device_train_batch_size: 16
