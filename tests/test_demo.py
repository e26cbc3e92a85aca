"""The demo's script, on tiny models. docs/benchmarks.md has its results on the real ones."""

import pytest
import tiny
import transformers


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judge")
    settings = tiny.GROUPED | {"vocab_size": tiny.VOCABULARY, "id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
    transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**settings)).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def demo(model, judge, folder):
    flags = {"model_name_or_path": model, "judge_name_or_path": judge, "output_dir": folder}
    return tiny.shell([tiny.ROOT / "scripts" / "demo.sh", *tiny.as_flags(flags)])


def test_the_demo_runs_three_steps_and_reports(world, judge, tmp_path):
    result = demo(world.sft, judge, tmp_path / "a folder")
    assert result.returncode == 0, result.stderr
    assert all((tmp_path / "a folder" / step / "tercet.json").exists() for step in ("sft", "reward", "rlhf"))
    assert result.stdout.count("before PPO") == result.stdout.count("after PPO") == 8
    assert "win rate" in result.stdout and (tmp_path / "a folder" / "report.html").exists()
    assert f"--logdir '{tmp_path / 'a folder'}'" in result.stdout


def test_a_failed_check_fails_the_script(judge, tmp_path):
    result = demo(tmp_path / "nowhere", judge, tmp_path)
    assert result.returncode == 2
    assert "Step 1 of 3" not in result.stdout and "In sft: There is no model folder" in result.stderr
