"""The charts of each step, which TensorBoard and the report both lay out."""

Charts = dict[str, dict[str, list[str]]]
"""By section and title, the scalars of each chart."""

_LOSS = {"Loss": ["train/loss", "eval/loss"]}
_PAIRS = _LOSS | {"Accuracy": ["train/accuracy", "eval/accuracy"], "Margin": ["train/margin", "eval/margin"]}
_SPEED = {"Tokens per second": ["perf/tokens_per_second"]}
_OPTIMISER = {"Gradient norm": ["train/grad_norm"], "Learning rate": ["train/learning_rate"]} | _SPEED

DASHBOARDS: dict[str, Charts] = {
    "sft": {"Learning": _LOSS, "Optimiser": _OPTIMISER},
    "dpo": {"Learning": _PAIRS, "Optimiser": _OPTIMISER},
    "reward": {
        "Learning": _PAIRS,
        "Length and calibration": {
            "Accuracy at matched length": ["eval/matched_accuracy"],
            "Correlation of score and length": ["eval/length_correlation"],
            "Calibration error": ["eval/calibration_error"],
        },
        "Optimiser": _OPTIMISER,
    },
    "rlhf": {
        "Learning": {
            "Reward": ["reward/mean", "eval/reward"],
            "KL, nats per answer": ["kl/sequence", "eval/kl"],
            "Judge": ["eval/judge"],
        },
        "Health": {
            "Answer length, tokens": ["rollout/answer_length", "eval/answer_length"],
            "Share of answers that end": ["rollout/finished_share"],
            "Entropy, nats per token": ["actor/entropy"],
            "Repetition within answers": ["rollout/repetition"],
            "Same answer to other prompts": ["rollout/same_answer_share"],
            "Critic's explained variance": ["critic/explained_variance"],
        },
        "Optimiser": {"Clipped share": ["ppo/clip_fraction"], "Actor's gradient norm": ["actor/grad_norm"]} | _SPEED,
    },
}
