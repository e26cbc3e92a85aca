"""The verdicts, the report, the dashboard and the model card."""

import json
import math
import re
import shutil
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import tiny
import torch
import yaml
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from tercet.algorithms.preference import pair_checks
from tercet.config.errors import UsageError
from tercet.config.parse import parse
from tercet.config.report import ReportConfig
from tercet.models import card
from tercet.runtime.intervals import mean_interval, share_interval
from tercet.runtime.results import Results, read_results
from tercet.runtime.verdict import verdict_of
from tercet.tools import plots, report

HOSTILE = "</div></td><script>alert(1)</script> **bold** ![a](b) &amp; \x1b[2J\u202e\ud800"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def tercet_report(*arguments):
    report.run(parse(ReportConfig, list(map(str, arguments)), "tercet report"))


def logged(folder, before, after, judge=None):
    """A run of step 3 whose held-out answers had these scores."""
    folder.mkdir()
    (folder / "config.yaml").write_text(yaml.safe_dump({"actor_model_name_or_path": HOSTILE, "seed": len(folder.name)}))
    metrics, samples = [], []
    for step, scores in enumerate((before, after)):
        metrics.append({"step": step, "eval/reward": sum(scores) / len(scores), "eval/answer_length": 5})
        metrics[-1] |= {"eval/judge": sum(judge[step]) / len(scores)} if judge else {}
        for n, score in enumerate(scores):
            samples.append({"step": step, "prompt": HOSTILE, "answer": f"{HOSTILE}\nline", "score": score})
            samples[-1] |= {"judge": judge[step][n]} if judge else {}
    tiny.write_rows(folder / "metrics.jsonl", metrics)
    tiny.write_rows(folder / "samples.jsonl", samples)
    return folder


def test_the_intervals_match_the_tables():
    assert share_interval(0.81, 263) == pytest.approx((0.7583, 0.8528), abs=2e-4)
    assert share_interval(1.0, 10) == pytest.approx((0.7225, 1.0), abs=2e-4)
    for count, quantile in ((2, 12.706), (3, 4.303), (4, 3.182), (10, 2.262), (101, 1.984)):
        values = torch.arange(count).double()
        expected = quantile * values.std().item() / math.sqrt(count)
        assert mean_interval(values.tolist())[1] - values.mean().item() == pytest.approx(expected, rel=0.01)


def test_pair_checks_expose_a_scorer_of_length_and_one_that_is_too_sure():
    torch.manual_seed(0)
    lengths, quality = torch.randint(20, 200, (20_000, 2)).double(), torch.randn(20_000, 2).double()
    truth = quality + lengths / 50
    order = torch.bernoulli((truth[:, 1] - truth[:, 0]).sigmoid()).long()[:, None]
    lengths, truth = (x.gather(1, torch.cat([order, 1 - order], 1)) for x in (lengths, truth))
    honest, too_sure, of_length = (pair_checks(scores.flatten(), lengths) for scores in (truth, 5 * truth, lengths))
    assert honest["calibration_error"] < 0.015
    assert too_sure["calibration_error"] > 0.1
    assert of_length["length_correlation"] == pytest.approx(1)
    assert of_length["matched_accuracy"] < 0.55 < 0.65 < honest["matched_accuracy"]
    assert honest["longer_wins"] == pytest.approx((lengths[:, 0] > lengths[:, 1]).double().mean().item(), abs=0.005)
    assert (
        pair_checks(torch.zeros(2), torch.tensor([3, 9])).keys().isdisjoint({"length_correlation", "matched_accuracy"})
    )


def test_step_2_owns_up_when_length_explains_its_accuracy(world, flags, tmp_path, capsys):
    assert verdict_of(read_results(world.reward)).outcome == "good"
    # The long prompt must not make the two answers' lengths look matched.
    rows = [{"prompt": f"{n} " + "so " * 30, "chosen": "It is a fine one.", "rejected": "No."} for n in range(40)]
    data = tiny.write_rows(tmp_path / "pairs.jsonl", rows)
    last = tiny.run("reward", **flags["reward"] | {"data_path": data, "max_steps": 8}, eval_data_path=data)[-1]
    assert [last[f"eval/{name}"] for name in ("accuracy", "longer_wins", "pairs", "matched_pairs")] == [1, 1, 40, 0]
    out = capsys.readouterr().out
    assert 'not clearly better than "the longer answer wins"' in out
    assert "100.0% (95% interval 91.2% to 100.0%, 40 pairs)" in out
    assert all(len(line) < 90 for line in out.splitlines() if "held out:" in line)


@pytest.mark.parametrize(
    ("after", "judge", "outcome", "words"),
    [
        ([1, 6, 11.1, 16], None, "good", "reward rose."),
        ([9, 0, 19, 9], None, "unclear", "did not clearly change"),
        ([-1, 4, 9.1, 14], None, "bad", "reward fell"),
        ([1, 6, 11.1, 16], [[1] * 4, [0] * 4], "bad", "rose, but the judge's score fell"),
        ([1, 6, 11.1, 16], [[1] * 4, [1] * 4], "unclear", "but the judge's score did not"),
    ],
)
def test_step_3s_verdict_compares_each_prompt_with_itself(after, judge, outcome, words, tmp_path):
    verdict = verdict_of(read_results(logged(tmp_path / "run", [0, 5, 10, 15], after, judge)))
    assert verdict.outcome == outcome
    assert words in verdict.headline


@pytest.mark.parametrize(
    ("after", "outcome", "words"), [(6.0, "good", "fell"), (6.375, "unclear", "barely changed"), (7.0, "bad", "rose")]
)
def test_a_loss_must_move_by_more_than_a_rounding(after, outcome, words, tmp_path):
    verdict = verdict_of(Results(tmp_path, {}, [{"step": 0, "eval/loss": 6.377}, {"step": 1, "eval/loss": after}], []))
    assert (verdict.outcome, verdict.headline.partition(":")[0]) == (outcome, f"The held-out loss {words}")


def test_one_page_holds_three_steps_and_an_unfinished_run_with_no_held_out_rows(world, flags, tmp_path):
    runs = tmp_path / "runs"
    for step in ("sft", "reward"):
        shutil.copytree(getattr(world, step), runs / step)
    tiny.run("rlhf", **flags["rlhf"] | {"output_dir": runs / "ppo"})
    data = tiny.write_rows(tmp_path / "one.jsonl", [{"prompt": "Hi"}])
    tiny.run("rlhf", **flags["rlhf"] | {"output_dir": runs / "cut", "data_path": data}, kl_coef=0)
    (runs / "cut/tercet.json").unlink()
    with (runs / "cut/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "reward/mean": NaN, "actor/entropy": Infinity}\n{"step": 4, "rew')
    tercet_report(runs, "--plot_path", tmp_path / "plot.svg")

    page = Page(runs / "report.html")
    places = [page.text.index(words) for words in ("loss fell", "beats chance", "no held-out rows", "held-out reward")]
    assert places == sorted(places)
    assert places[-1] < page.text.index("Learning")
    for words in ("unfinished, at step 3", "Reward against KL", "Generating answers", "Flags that differ"):
        assert words in page.text
    assert all(row["answer"].strip() in page.text for row in tiny.read_rows(runs / "ppo/samples.jsonl"))
    assert not re.search(r"\b(nan|inf)\b", (runs / "report.html").read_text())
    plot = ElementTree.parse(tmp_path / "plot.svg")
    assert [len(plot.findall(f".//{{*}}{shape}")) for shape in ("polyline", "circle")] == [3, 4]


def test_text_stays_text_in_the_page_and_the_terminal(tmp_path, capsys):
    folders = [logged(tmp_path / name, [0, 1], [2, 4]) for name in ("<i>\x1b[2J", "other")]
    tercet_report(*folders, "--output_path", tmp_path / "both.html", "--plot_path", tmp_path / "both.svg")
    page = Page(tmp_path / "both.html")
    assert not {"script", "i", "img", "a", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert "</div></td><script>alert(1)</script> **bold** ![a](b) &amp; \\x1b[2J\\u202e\\ud800\nline" in page.text
    assert "<i>\\x1b[2J" in "".join(ElementTree.parse(tmp_path / "both.svg").getroot().itertext())
    assert "\x1b" not in page.text + capsys.readouterr().out


@given(st.lists(st.floats(-1e30, 1e30), min_size=1), st.integers(1, 40))
def test_any_curve_stays_within_its_chart(values, repeats):
    svg = ElementTree.fromstring(plots.chart("a", [plots.Line(list(enumerate(values * repeats)), "red")]))
    points = [tuple(map(float, point.split(","))) for point in svg.find("{*}polyline").get("points").split()]
    assert len(points) <= plots.MAX_POINTS
    assert all(plots.LEFT <= x <= plots.RIGHT and plots.TOP <= y <= plots.BOTTOM for x, y in points)
    assert 5 <= len(svg.findall("{*}text")) <= 18


def test_mistakes_are_named_and_the_report_needs_no_torch(world, tmp_path):
    for arguments, words in (
        ([tmp_path / "absent"], "holds no run"),
        ([world.sft, "--output_path", world.sft / "config.yaml"], "ends in .html"),
        ([world.sft, "--output_path", world.sft / "config.yaml" / "a.html"], "Cannot write"),
        ([world.sft, "--plot_path", tmp_path / "a.svg"], "step 3's curves"),
    ):
        with pytest.raises(UsageError, match=words):
            tercet_report(*arguments)
    check = "import sys, tercet.tools.report; sys.exit('torch' in sys.modules)"
    assert tiny.shell([sys.executable, "-c", check]).returncode == 0


def test_a_fault_in_the_card_the_verdict_or_the_report_loses_no_run(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tercet.runtime.verdict._of_loss", lambda *_: 1 / 0)
    tiny.run("sft", **flags["sft"])
    report.write_report(tmp_path / "out")
    out = capsys.readouterr().out
    assert all(f"{what} is left out: division by zero" in out for what in ("card", "verdict", "report.html"))
    assert read_results(tmp_path / "out").is_finished


@pytest.mark.parametrize("step", ["sft", "reward", "dpo", "rlhf"])
def test_each_step_has_a_dashboard_a_card_and_a_report(step, world, flags, tmp_path, capsys):
    judge = {"eval_reward_fn": f"{tiny.REWARDS}:warm"} if step == "rlhf" else {}
    rows = tiny.run(step, **flags[step], **judge, tensorboard_path=tmp_path / "boards")
    for folder in (tmp_path / "out/tensorboard", tmp_path / "boards/out"):
        board = EventAccumulator(str(folder)).Reload()
        layout = Layout.FromString(board.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
        patterns = [tag for section in layout.category for chart in section.chart for tag in chart.multiline.tag]
        assert len(patterns) > 4
        assert all(sum(bool(re.match(tag, name)) for name in board.Tags()["scalars"]) == 1 for tag in patterns)

    folders = [tmp_path / "out" / role for role in (("actor", "critic") if step == "rlhf" else ("",))]
    for written in (ModelCard.load(folder / "README.md") for folder in folders):
        assert written.data.tags == ["tercet", step]
        assert flags[step]["data_path"].name in written.text
        name, style = {"reward": ("accuracy", ".1%"), "rlhf": ("reward", ".3g")}.get(step, ("loss", ".3g"))
        assert format(rows[-1][f"eval/{name}"], style) in written.text
        assert not any(str(path) in written.content for path in (world.sft.parent, tmp_path, tiny.ROOT))
    report.write_report(tmp_path / "out")
    assert "Where the time went" in Page(tmp_path / "out/report.html").text
    assert "left out" not in capsys.readouterr().out


def test_a_card_names_a_hub_model_and_spares_a_readme_of_the_users(world, tmp_path):
    results = read_results(world.sft)
    results.flags.update(model_name_or_path="some/model", data_path=["some/data:main", "/home/me/gone.jsonl"])
    card.write_card(results, tmp_path, None)
    written = ModelCard.load(tmp_path / "README.md")
    assert written.data.base_model == "some/model"
    assert "- some/data:main\n    - gone.jsonl\n" in written.text
    (tmp_path / "README.md").write_text("Mine.")
    card.write_card(results, tmp_path, None)
    assert (tmp_path / "README.md").read_text() == "Mine."


def test_tensorboard_path_shows_only_the_latest_run_and_is_never_ignored(flags, tmp_path, capsys):
    settings = flags["sft"] | {"tensorboard_path": tmp_path / "boards", "overwrite_output_dir": True}
    for steps in (3, 2):
        tiny.run("sft", **settings | {"max_steps": steps})
    assert [event.step for event in EventAccumulator(str(tmp_path / "boards/out")).Reload().Scalars("train/loss")] == [
        1,
        2,
    ]
    with pytest.raises(SystemExit, match="2"):
        tiny.run("sft", **settings | {"tensorboard_path": flags["sft"]["data_path"]})
    assert "Cannot write to --tensorboard_path" in capsys.readouterr().err
    assert json.loads((tmp_path / "out/metrics.jsonl").read_text().splitlines()[-1])["step"] == 2
    tiny.run("sft", **settings, no_enable_tensorboard=True)
    assert "no effect --tensorboard_path" in capsys.readouterr().out
