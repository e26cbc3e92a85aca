"""The launch scripts."""

import sys

import pytest
import tiny

SCRIPTS = tiny.ROOT / "scripts"


def test_one_gpu_passes_flags_with_spaces_and_failures_on(flags, tmp_path):
    script = ["env", f"PORT={tiny.free_port()}", SCRIPTS / "one_gpu.sh", "sft"]
    settings = flags["sft"] | {"output_dir": "a folder", "system_prompt": "Be $kind; 'always'"}
    result = tiny.shell([*script, *tiny.as_flags(settings)], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Be $kind; 'always'" in (tmp_path / "a folder" / "tercet.json").read_text()
    assert tiny.shell([*script, *tiny.as_flags(settings), "--sed=1"]).returncode == 2


def test_two_launchers_train_step_3_as_two_nodes(flags, tmp_path):
    (tmp_path / "host file").write_text("# both are this machine\n127.0.0.1 slots=1\nlocalhost slots=1\n")
    settings = flags["rlhf"] | tiny.batch("rlhf", 4) | {"actor_zero_stage": 3, "output_dir": tmp_path / "two nodes"}
    script = [
        f"PORT={tiny.free_port()}",
        "OMP_NUM_THREADS=1",
        SCRIPTS / "multi_node.sh",
        tmp_path / "host file",
        "rlhf",
    ]
    nodes = [tiny.spawn(["env", f"NODE_RANK={n}", *script, *tiny.as_flags(settings)]) for n in (0, 1)]
    outputs = [node.communicate(timeout=200) for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    tiny.run("rlhf", **flags["rlhf"] | tiny.batch("rlhf", 8))
    tiny.assert_same_run(tmp_path / "two nodes", tmp_path / "out")


@pytest.mark.parametrize("signalled", [True, False])
def test_the_slurm_job_requeues_itself_only_after_the_early_signal(signalled, flags, tmp_path):
    """Slurm's two commands are stand-ins, and the task that they start is real."""
    wait = f'until grep -qs \'"step": 1,\' "{tmp_path}/out/metrics.jsonl"; do sleep 0.1; done; kill -USR1 $!'
    commands = {
        "srun": f'shift; SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=1 "$@" & {wait if signalled else ":"}; wait $!',
        "scontrol": 'if [[ $1 == show ]]; then echo 127.0.0.1; else echo "scontrol $*"; fi',
    }
    for name, text in commands.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    job = [
        "env",
        f"PATH={tmp_path}:/usr/bin:/bin",
        "SLURM_JOB_ID=7",
        "SLURM_JOB_NODELIST=n",
        SCRIPTS / "slurm.sh",
        "sft",
    ]
    result = tiny.shell([*job, *tiny.as_flags(flags["sft"] | {"max_steps": 10**6 if signalled else 0})])
    assert (result.returncode, "scontrol requeue 7" in result.stdout) == ((138, True) if signalled else (2, False))


def test_the_soak_script_kills_a_run_in_a_save(flags):
    settings = flags["rlhf"] | {"max_steps": 8, "output_dir": None}
    result = tiny.shell([sys.executable, SCRIPTS / "soak.py", "--kills=1", "rlhf", *tiny.as_flags(settings)])
    assert result.returncode == 0, result.stderr
    assert "the same weights" in result.stdout
