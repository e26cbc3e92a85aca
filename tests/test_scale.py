"""ZeRO, offloading, LoRA and fp16."""

import itertools
import json

import many_runs
import peft
import pytest
import tiny
import torch
import transformers
from deepspeed.accelerator import get_accelerator
from safetensors.torch import load_file

from tercet.config.supervised import SftConfig
from tercet.data.packing import pack
from tercet.models.loading import Checkpoint
from tercet.models.memory import Role, fit_memory
from tercet.runtime import ranks, shards
from tercet.stages.rlhf.loop import iterate


@pytest.mark.parametrize("step", ["sft", "reward", "dpo", "rlhf"])
def test_two_ranks_give_one_ranks_gradient_at_every_stage_with_and_without_lora(step, world, flags, tmp_path):
    # Of 5 rows, the last step takes one, and in step 3 the last minibatch has one: a rank then has none.
    data = {"data_path": tiny.write_rows(tmp_path / "data.jsonl", tiny.read_rows(world.pairs)[:5]), "max_grad_norm": 0}
    data |= {"eval_data_path": tiny.write_rows(tmp_path / "eval.jsonl", tiny.read_rows(world.pairs)[5:6])}
    data |= {"num_samples_per_prompt": 5, "enable_ema": True} if step == "rlhf" else {"max_steps": None}
    common = flags[step] | data | {"data_split": {"sft": "1,0,0", "rlhf": "0,0,1"}.get(step, "0,1,0")}
    strict = {"deepspeed_config": tiny.strict_zero3(tmp_path)}
    variants = {str(stage): tiny.for_each_model(step, zero_stage=stage) for stage in range(4)}
    variants["3 strict"] = variants["3"] | strict | tiny.for_each_model(step, gradient_checkpointing=True)
    variants["3 offloaded"] = variants["3"] | strict | {"offload": True}
    variants["2 offloaded"] = variants["2"] | {"offload": True}
    if step == "rlhf":
        variants["2 offloaded"] |= {"offload_reference_model": True, "offload_reward_model": True}
        variants["mixed"] = strict | {"actor_zero_stage": 3, "critic_zero_stage": 1}

    runs = {}
    for lora, (name, variant) in itertools.product((0, 4), variants.items()):
        settings = common | variant | tiny.for_each_model(step, lora_dim=lora) | tiny.batch(step, 2)
        runs[lora, name] = settings | {"output_dir": tmp_path / f"{lora} {name}", "max_tokens_per_micro_batch": 40}
    tiny.on_two_ranks([(step, settings) for settings in runs.values()])
    for lora in (0, 4):
        one = common | tiny.for_each_model(step, lora_dim=lora) | tiny.batch(step, 4)
        many_runs.run([step, *tiny.as_flags(one | {"output_dir": tmp_path / str(lora)})])
    for (lora, name), settings in runs.items():
        ours, expected = (
            load_file(folder / "gradients.st") for folder in (settings["output_dir"], tmp_path / str(lora))
        )
        assert max(gradient.abs().max() for gradient in expected.values()) > 0.01
        torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-5, msg=lambda text, name=name: f"{name}: {text}")
        tiny.assert_same_run(settings["output_dir"], tmp_path / str(lora))


def test_under_zero_3_one_rank_may_end_at_once_while_the_other_writes_to_the_limit(flags, tmp_path):
    rows = [{"prompt": "Hush", "chosen": "<eos>"}, {"prompt": "Talk", "chosen": " on" * 40}]
    data = {"data_path": tiny.write_rows(tmp_path / "two.jsonl", rows), "eval_data_path": tmp_path / "two.jsonl"}
    bloom = tiny.save_model(tmp_path / "base", "bloom")
    runs = []
    for name, base, backend in [("fast", None, "fast"), ("stock", None, "deepspeed"), ("bloom", bloom, "auto")]:
        first = {"max_steps": 60, "learning_rate": 1e-2, "output_dir": tmp_path / f"{name}_sft"}
        tiny.run("sft", **flags["sft"] | data | first | ({"model_name_or_path": base} if base else {}))
        settings = {"actor_model_name_or_path": first["output_dir"], "output_dir": tmp_path / name, "top_k": 1}
        settings |= {"deepspeed_config": tiny.strict_zero3(tmp_path), "rollout_backend": backend, "actor_zero_stage": 3}
        runs.append(("rlhf", flags["rlhf"] | data | settings | tiny.batch("rlhf", 1) | {"actor_learning_rate": 1e-6}))
    tiny.on_two_ranks(runs)
    for _, settings in runs:
        last = tiny.read_rows(settings["output_dir"] / "metrics.jsonl")[-1]
        assert (last["rollout/answer_length"], last["rollout/finished_share"]) == ((1 + 24) / 2, 0.5)


def test_under_zero_3_the_weights_are_gathered_once_per_rollout_and_then_released(flags, tmp_path, monkeypatch):
    settings = tiny.for_each_model("rlhf", zero_stage=3) | {"deepspeed_config": tiny.strict_zero3(tmp_path)}
    with tiny.ppo(**flags["rlhf"], **settings) as (roles, questions):
        gathers, gathered, policy = [], shards.gathered, roles.actor.engine.module
        monkeypatch.setattr(shards, "gathered", lambda parameters: gathers.append(1) or gathered(parameters))
        policy.head.register_forward_pre_hook(lambda *_: pytest.fail("the hooked model has run"))
        policy.backbone.register_forward_pre_hook(lambda *_: pytest.fail("the hooked model has run"))
        assert roles.actor.answer(questions[:8], [0]).mask.shape[1] > 10
    assert gathers == [1]
    for model in (policy, roles.reference, roles.rewards.model.model, roles.critic.engine.module):
        assert not sum(parameter.numel() for parameter in model.parameters())
    assert all(parameter.is_meta for parameter in roles.actor.engine.twin.copy.parameters())


@pytest.mark.parametrize(("lora", "stage"), [(4, 0), (0, 3), (4, 3)])
def test_before_the_first_update_the_ratio_is_1_and_the_kl_is_0(lora, stage, flags, tmp_path):
    settings = {"actor_model_name_or_path": tiny.save_model(tmp_path / "gpt2", "gpt2"), "temperature": 0.7}
    settings |= {"actor_lora_dim": lora, "actor_zero_stage": stage, "deepspeed_config": tiny.strict_zero3(tmp_path)}
    _, first, second = tiny.run("rlhf", **flags["rlhf"] | settings, ppo_epochs=2)
    assert max(abs(first["kl/sequence"]), first["ppo/first_ratio_gap"], second["rollout/logprob_gap"]) < 1e-4
    assert abs(second["kl/sequence"]) > 1e-3


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "opt", "bloom"])
@pytest.mark.parametrize(("lora", "stage"), [(4, 0), (0, 3), (4, 3)])
def test_exports_give_the_logged_results_in_plain_transformers_and_peft(kind, lora, stage, world, flags, tmp_path):
    base, rows = tiny.save_model(tmp_path / "base", kind), tiny.read_rows(world.pairs)[:1]
    settings = {"model_name_or_path": base, "eval_data_path": tiny.write_rows(tmp_path / "eval.jsonl", rows)}
    settings |= {"lora_dim": lora, "zero_stage": stage, "deepspeed_config": tiny.strict_zero3(tmp_path)}
    classes = {"sft": transformers.AutoModelForCausalLM, "reward": transformers.AutoModelForSequenceClassification}
    for step, auto in classes.items():
        first, *_, last = tiny.run(step, **flags[step] | settings | {"output_dir": tmp_path / step})
        assert last["eval/loss"] != pytest.approx(first["eval/loss"], abs=2e-4)
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / step)
        start = len(tokenizer.apply_chat_template(rows[0]["prompt"], add_generation_prompt=True)["input_ids"])
        chosen, rejected = (
            tokenizer.apply_chat_template(rows[0]["prompt"] + rows[0][side], return_tensors="pt")["input_ids"]
            for side in ("chosen", "rejected")
        )
        models = [auto.from_pretrained(tmp_path / step)]
        if lora:
            models += [
                peft.PeftModel.from_pretrained(auto.from_pretrained(base, num_labels=1), tmp_path / step / "adapter")
            ]
        for model in models:
            if step == "sft":
                loss = -tiny.stock_logprobs(model, chosen[0].tolist())[start - 1 :].mean()
            else:
                loss = -(model(chosen).logits - model(rejected).logits).sigmoid().log()
            assert loss.item() == pytest.approx(last["eval/loss"], abs=1e-4)


def test_lora_says_so_when_it_finds_no_layer(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        tiny.run("sft", **flags["sft"], lora_dim=4, lora_module_name="decoder.layers.")
    assert "names such as model.layers.0.self_attn.q_proj" in capsys.readouterr().err


def test_under_lora_two_backbones_serve_four_roles_and_100_rollouts_leave_them_as_they_were(world, flags):
    settings = tiny.for_each_model("rlhf", lora_dim=4) | tiny.batch("rlhf", 2) | {"max_answer_seq_len": 4}
    with tiny.ppo(**flags["rlhf"] | settings, dtype="bf16", lr_scheduler_type="constant") as (roles, questions):
        actor, critic = roles.actor.engine.module, roles.critic.engine.module
        assert (roles.reference.model, roles.rewards.model.model.model) == (actor, critic)
        rollout = roles.actor.answer(questions[:4], [0])

        def state():
            batch = pack(rollout.rows, torch.device("cpu"))
            with torch.no_grad():
                frozen = roles.reference(batch), roles.rewards.model.score(rollout.examples)
                return frozen, (actor(batch), critic(batch), critic.copy_of_head())

        frozen, trained = state()
        for step in range(100):
            iterate(roles, questions[step : step + 2], 0.05, step)
        assert all(map(torch.equal, frozen, state()[0]))
        assert not any(map(torch.equal, trained, state()[1]))
    now = {name.replace(".base_layer", ""): tensor for name, tensor in actor.model.state_dict().items()}
    assert all(now[name].equal(tensor.bfloat16()) for name, tensor in tiny.weights(world.sft).items())


def test_under_lora_the_learning_rate_is_ten_times_as_high(flags):
    assert tiny.run("sft", **flags["sft"] | {"learning_rate": None}, lora_dim=2)[1]["train/learning_rate"] == 1e-4


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_fp16_counts_the_steps_that_it_skips_and_resumes_with_its_scale(stage, flags, tmp_path, monkeypatch):
    # Torch can do fp16 on any CPU, and DeepSpeed allows it only where that is fast.
    monkeypatch.setattr(get_accelerator(), "is_fp16_supported", lambda: True)
    (tmp_path / "ds.json").write_text(json.dumps({"fp16": {"enabled": True, "initial_scale_power": 22}}))
    settings = flags["sft"] | {"deepspeed_config": tmp_path / "ds.json", "zero_stage": stage, "max_steps": 16}
    settings |= {"lr_scheduler_type": "constant", "save_interval": 2}
    first, *steps = tiny.run("sft", **settings)
    skipped = sum("train/grad_norm" not in step for step in steps)
    assert 2 < skipped == steps[-1]["train/skipped_steps"] < 12
    assert steps[-1]["eval/loss"] < first["eval/loss"] - 0.1
    for length in (2, 12, 16):
        tiny.run("sft", **settings | {"max_steps": length, "output_dir": tmp_path / "resumed"})
    torch.testing.assert_close(tiny.weights(tmp_path / "resumed"), tiny.weights(tmp_path / "out"), atol=0, rtol=0)


def test_a_deepspeed_config_is_merged_over_ours(flags, tmp_path, capsys):
    theirs = {"zero_optimization": {"stage": 1, "reduce_bucket_size": 99}, "bf16": {"enabled": "auto"}}
    (tmp_path / "ds.json").write_text(json.dumps(theirs | {"gradient_clipping": 7, "optimizer": {"type": "Lamb"}}))
    with tiny.ppo(**flags["rlhf"], deepspeed_config=tmp_path / "ds.json") as (roles, _):
        engine = roles.actor.engine
    assert (engine.zero_optimization_stage(), engine.zero_reduce_bucket_size(), engine.gradient_clipping()) == (
        1,
        99,
        1,
    )
    assert "no effect optimizer in --deepspeed_config" in capsys.readouterr().out
    for content, flag, words in [(theirs, 2, "says 1"), ({"zero_optimization": {"stag": 1}}, None, "stag")]:
        (tmp_path / "ds.json").write_text(json.dumps(content))
        with pytest.raises(SystemExit, match="2"):
            tiny.run("sft", **flags["sft"], deepspeed_config=tmp_path / "ds.json", zero_stage=flag)
        assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("gpus", "gib", "lora", "stage", "checkpointing"),
    [(8, 80, 0, 2, False), (8, 48, 0, 2, True), (8, 32, 0, 3, True), (1, 80, 16, 2, False), (1, 32, 16, 2, True)],
)
def test_auto_takes_the_fastest_settings_that_fit_8b_weights(gpus, gib, lora, stage, checkpointing):
    shape = transformers.LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
    config = SftConfig(model_name_or_path="m", data_path=("d",), dtype="bf16", lora_dim=lora)
    chosen = fit_memory(config, [Role("model", Checkpoint("m", shape, None, None))], 2048, gpus, gib * 2**30, "cuda")
    assert (chosen.zero_stage, chosen.gradient_checkpointing) == (stage, checkpointing)
    assert 2048 <= chosen.max_tokens_per_micro_batch <= 8192


def test_an_actor_too_large_to_gather_takes_deepspeeds_rollout(flags, monkeypatch, capsys):
    monkeypatch.setattr(ranks, "total_memory", lambda: 2**20)
    tiny.run("rlhf", **flags["rlhf"] | {"max_steps": 1}, actor_zero_stage=3)
    assert "HybridEngineRollout" in capsys.readouterr().out


def test_running_out_of_memory_names_the_phase_and_the_flags(flags):
    with tiny.ppo(**flags["rlhf"]) as (roles, questions):
        roles.critic.engine.module.register_forward_hook(lambda *_: torch.empty(2**56))
        with pytest.raises(Exception, match=r"memory in the critic phase.*--critic_gradient_checkpointing"):
            iterate(roles, questions[:16], 0.05, 1)


def test_a_dry_run_prints_the_plan_and_touches_nothing(flags, tmp_path, capsys):
    for name in ("actor", "reward"):
        folder = flags["rlhf"][f"{name}_model_name_or_path"]
        (copy := tmp_path / name).mkdir()
        for file in (*folder.glob("*.json"), *folder.glob("*.jinja")):  # and no weights
            (copy / file.name).write_bytes(file.read_bytes())
        flags["rlhf"][f"{name}_model_name_or_path"] = copy
    tiny.cli.main(["rlhf", *tiny.as_flags(flags["rlhf"]), "--dry_run", "--prompt_format", "raw"])
    plan = capsys.readouterr().out
    assert all(f"{role}: weights" in plan for role in ("actor", "reference", "critic", "reward"))
    assert all(text in plan for text in ("16 answers per rollout", "shortcut", "was trained with --prompt_format chat"))
    assert not (tmp_path / "out").exists()
