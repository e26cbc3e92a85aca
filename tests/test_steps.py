"""Whole runs of the three steps, and what they leave behind."""

import json
import math
import shutil

import pytest
import tiny
import torch
import transformers
import yaml
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from tercet.runtime.log import RunLog
from tercet.runtime.manifest import read_manifest
from tercet.stages.rlhf.loop import iterate

STEPS = ["sft", "reward", "rlhf", "dpo"]
SHARED_SCALARS = "perf/tokens_per_second perf/step_seconds "
SCALARS = {
    "sft": SHARED_SCALARS + "train/loss train/grad_norm eval/loss eval/perplexity",
    "reward": SHARED_SCALARS + "train/loss train/grad_norm eval/loss eval/accuracy",
    "dpo": SHARED_SCALARS + "train/loss train/grad_norm eval/loss eval/accuracy",
    "rlhf": SHARED_SCALARS + "reward/mean eval/reward kl/sequence eval/kl actor/loss actor/grad_norm actor/entropy "
    "critic/loss ppo/clip_fraction ppo/first_ratio_gap rollout/logprob_gap rollout/answer_length "
    "rollout/finished_share perf/generate_seconds perf/old_logprob_seconds",
}


def test_steps_1_and_2_learn(world):
    first, *_, last = tiny.read_rows(world.sft / "metrics.jsonl")
    assert last["eval/loss"] < 0.25 * first["eval/loss"]
    assert last["eval/perplexity"] == pytest.approx(math.exp(last["eval/loss"]))
    assert tiny.read_rows(world.reward / "metrics.jsonl")[-1]["eval/accuracy"] > 0.8


@pytest.mark.parametrize("step", STEPS)
def test_a_run_leaves_its_metrics_and_can_be_repeated_from_its_config(step, flags, tmp_path):
    metrics, out = tiny.run(step, **flags[step] | {"max_steps": 3}, eval_interval=2), tmp_path / "out"
    assert [(row["step"], any("eval/" in name for name in row)) for row in metrics] == [(0, 1), (1, 0), (2, 1), (3, 1)]
    assert set(SCALARS[step].split()) <= metrics[-1].keys()
    board = EventAccumulator(str(out / "tensorboard")).Reload()
    assert {name: board.Scalars(name)[-1].value for name in board.Tags()["scalars"]} | {"step": 3} == pytest.approx(
        metrics[-1], rel=1e-6
    )
    assert ("eval/samples/text_summary" in board.Tags()["tensors"]) == (step == "rlhf")
    assert yaml.safe_load((out / "config.yaml").read_text())["dtype"] == "fp32"
    again = tiny.run(step, config=out / "config.yaml", output_dir=tmp_path / "again")
    assert {name: value for name, value in again[-1].items() if "perf/" not in name}.items() <= metrics[-1].items()


def test_exports_give_plain_transformers_the_logged_results(world, flags, tmp_path):
    rows = tiny.read_rows(world.pairs)[:6]
    held_out = {"eval_data_path": tiny.write_rows(tmp_path / "held_out.jsonl", rows)}
    logged = {s: tiny.run(s, **flags[s] | held_out | {"output_dir": tmp_path / s})[-1] for s in ("sft", "reward")}

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "sft", local_files_only=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "sft", local_files_only=True)
    logprobs = []
    for row in rows:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        whole = tokenizer.apply_chat_template(row["prompt"] + row["chosen"])["input_ids"]
        logprobs.append(tiny.stock_logprobs(model, whole)[len(prompt) - 1 :])
    assert -torch.cat(logprobs).mean().item() == pytest.approx(logged["sft"]["eval/loss"], abs=1e-5)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "reward", local_files_only=True)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "reward", local_files_only=True)
    chosen, rejected = (
        model(**tokenizer.apply_chat_template([r["prompt"] + r[side] for r in rows], padding=True, return_tensors="pt"))
        for side in ("chosen", "rejected")
    )
    loss = -torch.nn.functional.logsigmoid(chosen.logits - rejected.logits).mean()
    assert loss.item() == pytest.approx(logged["reward"]["eval/loss"], abs=1e-5)


def test_step_3s_exports_are_the_trained_actor_and_critic(flags, tmp_path):

    tiny.run("rlhf", **flags["rlhf"])
    out = tmp_path / "out"
    again = {"actor_model_name_or_path": out / "actor", "critic_model_name_or_path": out / "critic"}
    with tiny.ppo(**flags["rlhf"] | again | {"output_dir": tmp_path / "again"}) as (roles, questions):
        rollout = roles.actor.answer(questions[:1], [0])
        values = rollout.read_by(roles.critic.engine.module, 99)[0]
        assert iterate(roles, questions[:16], 0.05, 1)["critic/loss"] < 1
    ((sequence,),) = rollout.rows
    actor = transformers.AutoModelForCausalLM.from_pretrained(out / "actor", local_files_only=True)
    torch.testing.assert_close(tiny.stock_logprobs(actor, sequence.ids)[sequence.reads], rollout.sampler_logprobs[0])
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(out / "critic", local_files_only=True)
    value = critic(torch.tensor(sequence.ids[:-1])[None]).logits[0, 0] - read_manifest(out / "critic").reward_mean
    torch.testing.assert_close(value, values[-1])
    for name, start in (("actor", "actor_model_name_or_path"), ("critic", "reward_model_name_or_path")):
        assert transformers.AutoTokenizer.from_pretrained(out / name).chat_template
        before, after = (tiny.weights(folder)["model.norm.weight"] for folder in (flags["rlhf"][start], out / name))
        assert not before.equal(after)


def test_with_pad_equal_to_eos_an_overfitted_model_stops(flags, tmp_path):
    rows = [{"prompt": "Who is there?", "chosen": " Nobody at all."}]
    settings = {"data_path": tiny.write_rows(tmp_path / "one.jsonl", rows), "max_steps": 40, "learning_rate": 1e-2}
    tiny.run("sft", **flags["sft"] | settings, per_device_train_batch_size=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    out = model.generate(**tokenizer("Who is there?", return_tensors="pt"), max_new_tokens=50)
    assert tokenizer.decode(out[0]) == "Who is there? Nobody at all.<eos>"


def test_later_steps_follow_step_1s_format(flags, tmp_path):
    rows = [{"prompt": f"Q{n}", "chosen": " yes", "rejected": " no"} for n in range(40)]
    data = {"data_path": tiny.write_rows(tmp_path / "plain.jsonl", rows)}
    chat = {"prompt_format": "chat", "system_prompt": "Hi"}
    for name, first, expected in (("raw", {}, "Q1"), ("chat", chat, "Hi\n\nHuman: Q1\n\nAssistant:")):
        tiny.run("sft", **flags["sft"] | data | first | {"output_dir": tmp_path / name})
        with tiny.ppo(**flags["rlhf"] | data | {"actor_model_name_or_path": tmp_path / name}) as (roles, _):
            template = roles.actor.template
        assert template.prompt_text(template.prompt(tiny.example(rows[1]))) == expected


def test_bloom_goes_through_the_three_steps_on_the_fallback(flags, tmp_path, capsys):
    base, sft, reward = tiny.save_model(tmp_path / "bloom", "bloom"), tmp_path / "sft", tmp_path / "reward"
    longer = {"max_steps": 20, "learning_rate": 1e-2}
    first, *_, last = tiny.run("sft", **flags["sft"] | longer | {"model_name_or_path": base, "output_dir": sft})
    assert last["eval/loss"] < first["eval/loss"] - 1
    tiny.run("reward", **flags["reward"] | {"model_name_or_path": sft, "output_dir": reward})
    settings = flags["rlhf"] | {"actor_model_name_or_path": sft, "reward_model_name_or_path": reward}
    steps = tiny.run("rlhf", **settings)
    assert steps[1]["ppo/first_ratio_gap"] < 1e-5 < abs(steps[2]["kl/sequence"])
    assert capsys.readouterr().out.count("stock padded attention") == 6
    with pytest.raises(SystemExit, match="2"):
        tiny.run("rlhf", **settings | {"output_dir": tmp_path / "fast"}, rollout_backend="fast")


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_bf16_keeps_updates_that_are_too_small_for_it(stage, flags, tmp_path):
    """Norm weights of 1.0 have bf16 neighbours 0.004 away, so only fp32 master weights let steps of 0.001 add up."""
    tiny.run("sft", **flags["sft"] | {"max_steps": 20}, dtype="bf16", zero_stage=stage)
    assert (tiny.weights(tmp_path / "out")["model.norm.weight"] != 1).any()


def test_in_bf16_neither_the_stage_nor_the_budget_changes_the_update(flags, tmp_path):
    def second_loss(name, **settings):
        return tiny.run("sft", **flags["sft"] | {"output_dir": tmp_path / name, "learning_rate": 1e-2}, **settings)[2]

    expected = second_loss("fp32")["train/loss"]
    for stage, budget in ((0, 999), (1, 999), (2, 999), (2, 1)):
        result = second_loss(f"{stage}_{budget}", dtype="bf16", zero_stage=stage, max_tokens_per_micro_batch=budget)
        assert result["train/loss"] == pytest.approx(expected, abs=0.01)


def test_ppo_runs_in_bf16(flags):
    steps = tiny.run("rlhf", **flags["rlhf"], dtype="bf16", ppo_epochs=2, actor_gradient_checkpointing=True)
    assert all(step["rollout/logprob_gap"] < 0.03 and step["actor/grad_norm"] > 0 for step in steps[1:])


@pytest.mark.parametrize("schedule", ["linear", "cosine_with_restarts", "polynomial", "constant_with_warmup"])
def test_schedules_warm_up_to_the_given_rate(schedule, flags):
    settings = {"max_steps": 4, "learning_rate": 1e-8, "num_warmup_steps": 2, "lr_scheduler_type": schedule}
    rates = [row["train/learning_rate"] for row in tiny.run("sft", **flags["sft"] | settings)[1:]]
    assert rates[:3] == pytest.approx([0, 5e-9, 1e-8], abs=1e-12)


def test_a_missing_weight_is_an_error(world, flags, tmp_path, capsys):
    shutil.copytree(world.reward, tmp_path / "broken")
    weights = {name: tensor for name, tensor in tiny.weights(world.reward).items() if name != "score.weight"}
    save_file(weights, tmp_path / "broken" / "model.safetensors")
    with pytest.raises(SystemExit, match="2"):
        tiny.run("rlhf", **flags["rlhf"] | {"reward_model_name_or_path": tmp_path / "broken"})
    assert "score.weight" in capsys.readouterr().err


@pytest.mark.parametrize("stage", [0, 2])
def test_a_loss_that_is_not_finite_stops_the_run_and_saves_nothing(stage, flags, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        tiny.run("sft", **flags["sft"] | {"learning_rate": 1e30, "max_steps": 5}, zero_stage=stage)
    assert "not finite in update" in capsys.readouterr().err
    assert not (tmp_path / "out" / "model.safetensors").exists()
    assert len(tiny.run("sft", **flags["sft"])) == 3  # and the folder can be used again


def test_a_finished_run_is_kept_and_an_edited_file_is_read_anew(flags, tmp_path, capsys):
    data = tiny.write_rows(tmp_path / "data.jsonl", [{"prompt": "Q", "chosen": " yes"}])
    settings = flags["sft"] | {"data_path": data}
    first = tiny.run("sft", **settings)
    assert tiny.run("sft", **settings) == first
    assert "already holds this run" in capsys.readouterr().out
    data.write_text(data.read_text().replace("yes", "nah"))
    with pytest.raises(SystemExit, match="2"):
        tiny.run("sft", **settings)
    assert tiny.read_rows(tmp_path / "out" / "metrics.jsonl") == first
    second = tiny.run("sft", **settings, overwrite_output_dir=True)
    assert len(second) == len(first)
    assert second[1]["train/loss"] != first[1]["train/loss"]


def test_a_refused_overwrite_leaves_the_finished_run_as_it_was(flags, tmp_path, capsys):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}

    tiny.run("rlhf", **flags["rlhf"])
    before = contents()
    for step, mistake in (("rlhf", {"critic_warmup_steps": 9}), ("sft", {})):
        with pytest.raises(SystemExit, match="2"):
            tiny.run(step, **flags[step], **mistake, overwrite_output_dir=True)
        assert contents() == before
    tiny.run("rlhf", **flags["rlhf"], no_enable_tensorboard=True, deepspeed=True, local_rank=0)
    assert "already holds this run" in capsys.readouterr().out


def test_no_run_writes_over_its_input_or_into_another_runs_folder(world, flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        tiny.run("sft", **flags["sft"] | {"output_dir": world.base}, overwrite_output_dir=True)
    assert "starts from" in capsys.readouterr().err
    with tiny.ppo(**flags["rlhf"]), pytest.raises(SystemExit, match="2"):
        tiny.run("sft", **flags["sft"])
    assert "Another run" in capsys.readouterr().err


def test_a_stored_manifest_of_format_1_opens(tmp_path):
    share = {"step": "sft", "source": "a/b", "digest": "00", "start": 0.0, "end": 0.2}
    stored = {"format_version": 1, "step": "reward", "fingerprint": "11", "data_split": "2,4,4", "shares": [share]}
    stored |= {"prompt_format": "raw", "system_prompt": None, "chat_template_kwargs": {}}
    (tmp_path / "tercet.json").write_text(json.dumps(stored | {"reward_mean": 1.5, "reward_std": 2.0}))
    manifest = read_manifest(tmp_path)
    assert (manifest.prompt_format, manifest.shares[0].end, manifest.reward_std) == ("raw", 0.2, 2.0)


def test_an_answer_stays_text_in_tensorboard(tmp_path):
    (tmp_path / "config.yaml").write_text("{}")
    with RunLog(tmp_path, 1, tensorboard=True) as log:
        log.samples(0, [{"prompt": "**a**", "answer": "\n\n# b ![c](d) <i>\x1b[2J", "score": 0.0}])
    (event,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("eval/samples/text_summary")
    html = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert html.startswith("<pre><code>prompt: **a**\nanswer: \\n\\n# b ![c](d) &lt;i&gt;\\x1b[2J")
