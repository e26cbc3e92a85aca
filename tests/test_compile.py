"""torch.compile. These trace and differentiate as a real run does, but skip generating kernels, which takes minutes."""

import pytest
import tiny
import torch
from torch._dynamo.backends.debugging import aot_eager

from tercet.config.supervised import SftConfig
from tercet.models import linear
from tercet.models.compiling import DYNAMO, WORK_THAT_REPAYS, wants_compiling
from tercet.runtime.log import RunLog


@pytest.fixture
def graphs(monkeypatch):
    made = []

    def backend(graph, inputs):
        made.append(graph)
        return aot_eager(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setitem(DYNAMO, "suppress_errors", False)
    with torch.compiler.set_stance(force_backend=backend):
        yield made


def test_compiled_ppo_gives_the_same_run_and_stops_compiling_as_lengths_change(flags, graphs, tmp_path, monkeypatch):
    settings = flags["rlhf"] | {"max_steps": 6, "ppo_epochs": 2, "top_p": 0.95, "critic_gradient_checkpointing": True}
    tiny.run("rlhf", **settings | {"output_dir": tmp_path / "plain"})
    assert not graphs
    counts, scalars = [], RunLog.scalars
    monkeypatch.setattr(RunLog, "scalars", lambda *arguments: counts.append(len(graphs)) or scalars(*arguments))
    steps = tiny.run("rlhf", **settings, compile="true")
    tiny.assert_same_run(tmp_path / "out", tmp_path / "plain")
    assert len({step["rollout/answer_length"] for step in steps[2:]}) > 2
    assert 0 < counts[1] == counts[-1]


@pytest.mark.parametrize("has_avx512", [False, True])
@torch.no_grad()
def test_a_compiled_product_leaves_onednn_out(has_avx512, graphs, monkeypatch):
    monkeypatch.setattr(linear, "HAS_AVX512", has_avx512)
    x, weight = torch.ones(4, 256), torch.ones(2048, 256)
    assert (torch.compile(linear.linear)(x, weight) == 256).all()
    (graph,) = graphs
    assert "mkldnn" not in graph.code


def test_auto_compiles_only_a_long_run_on_a_gpu():
    config = SftConfig(model_name_or_path="m", data_path=("d",))
    cases = ("cuda", 1), ("cuda", 0.9), ("cpu", 9)
    assert [wants_compiling(config, device, n * WORK_THAT_REPAYS) for device, n in cases] == [True, False, False]
