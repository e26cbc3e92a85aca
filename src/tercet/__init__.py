"""Three-step RLHF on DeepSpeed: supervised fine-tuning, a reward model, PPO."""
