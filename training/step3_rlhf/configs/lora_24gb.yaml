# For one 24 GB GPU: a 1.5B actor under LoRA, and someone else's reward model. Add --data_path.
actor_model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
reward_model_name_or_path: OpenAssistant/reward-model-deberta-v3-large-v2
output_dir: ../../output/lora_24gb
actor_lora_dim: 16
critic_lora_dim: 16
max_prompt_seq_len: 256
max_answer_seq_len: 256
generation_batches: 2
missing_eos_penalty: 1.0
