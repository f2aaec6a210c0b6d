"""Every release's run folder still resumes."""

import json
import shutil
from pathlib import Path

import freeze
import pytest

from hilbert_head import cli

each = pytest.mark.parametrize("release", freeze.RELEASES, ids=lambda path: path.name)


def records(run):
    return list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))


@pytest.mark.slow(but="defaults-[135]")
@each
@pytest.mark.parametrize("command", ["train --out run", freeze.RUN], ids=["stored", "defaults"])
def test_a_run_resumes_with_no_jump_in_its_loss(release, command, refusal):
    """A preempted job restarts by repeating its first command, so that must work too."""
    shutil.copytree(release, ".", dirs_exist_ok=True)
    own = json.loads((release / "interface.json").read_text()).get("run_flags", [])
    defaults = ["--config", "demo", "--adamw.weight-decay", "0.1", *own]
    flags = defaults if command == freeze.RUN else []
    if flags and release.name in ("2", "3"):  # These had another default, as the changelog says.
        assert "ran with paced.beta = 0" in refusal(*command.split(), *flags, "--resume")
        flags += ["--paced.beta", "0"]
    assert cli.main([*command.split(), *flags, "--resume"]) == 0
    assert Path("run/checkpoints/10").is_dir()
    found, (stored, wanted) = records(Path("run"))[-1], records(release / "run")
    assert (found["step"], found["tokens"]) == (wanted["step"], wanted["tokens"])
    for key in ("train_loss", "val_loss"):
        # The loss is falling fast here, and must go on doing so.
        assert stored[key] - found[key] > 0.8 * (stored[key] - wanted[key]) > 0
