"""`make test-gpu`, rehearsed on a CPU."""

import re

import pytest

from benchmarks import on_gpu


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert on_gpu.main([]) == 2
    assert "There is no GPU" in capsys.readouterr().err


@pytest.mark.slow
def test_the_stages_run_alone_and_share_one_table(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    for stage in on_gpu.STAGES:
        assert on_gpu.main([stage, "--tiny", "--out", str(tmp_path)]) == 0
    report = (tmp_path / "report.md").read_text()
    assert report.count("| ok |") == 6
    assert re.search(r"bfloat16 \| ok \| optax.adamw \S+ ms;.* paced \S+ ms", report)
    assert re.search(r"\d+ passed", report)
    assert re.search(r"paced \| ok \| [\d,]+ parameters; loss \d\.\d+; \S+ ms", report)
