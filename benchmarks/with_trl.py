"""Times TRL on a job that `run.py` has written. It runs in TRL's own environment, and imports nothing of Tercet's."""

import itertools
import json
import sys
import time
from pathlib import Path

import datasets
import torch
import transformers
import trl

EOS = 1


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def main(job):
    on_gpu, clock = torch.cuda.is_available(), Clock()
    size, rows = len(job["batches"][0]), list(itertools.chain(*job["batches"]))
    common = {"output_dir": job["output"], "per_device_train_batch_size": size, "report_to": "none"}
    common |= {"bf16": on_gpu, "use_cpu": not on_gpu, "save_strategy": "no", "disable_tqdm": True}
    if job["tuned"]:
        common |= {"gradient_checkpointing": False, "torch_compile": on_gpu}
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["policy"], padding_side="left")

    def load(auto, path):
        return auto.from_pretrained(job[path], dtype=torch.bfloat16 if on_gpu else torch.float32)

    policy, scorer = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
    in_order = {"train_sampling_strategy": "sequential", "num_train_epochs": 1, "max_length": None}
    if job["kind"] == "generate":
        model, trainer = load(policy, "policy").to("cuda" if on_gpu else "cpu"), None
        for batch in job["batches"]:
            inputs = tokenizer.pad({"input_ids": [row["prompt"] for row in batch]}, return_tensors="pt")
            model.generate(**inputs.to(model.device), max_new_tokens=job["answer_tokens"], do_sample=True, top_k=0)
            clock.on_step_end()
    elif job["kind"] == "grpo":
        data = datasets.Dataset.from_list([{"prompt": tokenizer.decode(row["prompt"])} for row in rows])
        common |= {"per_device_train_batch_size": size * job["samples"], "num_generations": job["samples"]}
        arguments = trl.GRPOConfig(
            **common, num_train_epochs=1, shuffle_dataset=False, max_completion_length=job["answer_tokens"], beta=0.0
        )

        def score(completions, **_):
            return [ord(answer[0]) % 2 if answer else 0 for answer in completions]

        trainer = trl.GRPOTrainer(load(policy, "policy"), score, arguments, data, processing_class=tokenizer)
    elif job["kind"] == "ppo":
        from trl.experimental.ppo import PPOConfig, PPOTrainer  # gone after 1.12

        data = datasets.Dataset.from_list([{"input_ids": row["prompt"]} for row in rows])
        one_update = {"num_ppo_epochs": 1, "num_mini_batches": 1, "num_sample_generations": 0, "temperature": 1.0}
        arguments = PPOConfig(**common, **one_update, total_episodes=len(rows), response_length=job["answer_tokens"])
        models = load(policy, "policy"), load(policy, "policy"), load(scorer, "scorer")
        trainer = PPOTrainer(arguments, tokenizer, *models, data, load(scorer, "scorer"), eval_dataset=data)
        trainer.dataloader = torch.utils.data.DataLoader(data, size, collate_fn=trainer.data_collator)
    elif job["kind"] == "sft":
        data = [
            {
                "input_ids": [*row["prompt"], *row["chosen"], EOS],
                "completion_mask": [0] * len(row["prompt"]) + [1] * (len(row["chosen"]) + 1),
            }
            for row in rows
        ]
        arguments = trl.SFTConfig(**common, **in_order, completion_only_loss=True)
        trainer = trl.SFTTrainer(
            load(policy, "policy"),
            arguments,
            train_dataset=datasets.Dataset.from_list(data),
            processing_class=tokenizer,
        )
    else:
        data = [{f"{side}_ids": [*row["prompt"], *row[side], EOS] for side in ("chosen", "rejected")} for row in rows]
        arguments = trl.RewardConfig(**common, **in_order)
        trainer = trl.RewardTrainer(
            load(scorer, "scorer"),
            arguments,
            train_dataset=datasets.Dataset.from_list(data),
            processing_class=tokenizer,
        )
    if trainer:
        trainer.add_callback(clock)
        trainer.train()
    names = ["perf/step_seconds"] + ["perf/generate_seconds"] * (not trainer)
    steps = [dict.fromkeys(names, end - start) for start, end in itertools.pairwise(clock.times)]
    if on_gpu:
        steps[-1]["perf/peak_memory_gib"] = torch.cuda.max_memory_allocated() / 2**30
    Path(job["result"]).write_text(json.dumps(steps))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
