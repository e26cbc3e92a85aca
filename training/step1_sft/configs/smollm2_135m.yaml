# A model small enough for a CPU. Add --data_path.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
output_dir: ../../output/smollm2/sft
max_seq_len: 512
per_device_train_batch_size: 8
learning_rate: 1.0e-4
