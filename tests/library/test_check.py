"""`python -m hilbert_head.check`."""

import itertools
import subprocess
import sys

import emulation
import jax
import optax
import pytest

import hilbert_head as hh
from hilbert_head import check
from hilbert_head.check import numerics, timing

ONE_DEVICE = jax.sharding.SingleDeviceSharding(jax.devices()[0])


@pytest.mark.slow
@pytest.mark.mesh
def test_it_passes_on_a_mesh_and_times_every_optimizer(capsys):
    assert check.main(["2500", "16"]) == 0
    printed = capsys.readouterr().out
    assert "A 2500 × 16 head in float32 on 8 × cpu" in printed
    assert printed.count("| ok |") == 19
    assert all(f"\n| {name} | " in printed.split("ms a step")[1] for name in timing.optimizers())


@pytest.mark.slow
def test_a_bfloat16_head_passes():
    assert [
        x for x in numerics.on_a_head(300, 64, ONE_DEVICE, "cpu", "bfloat16") if not x.passed
    ] == []


def test_it_needs_only_the_library():
    code = (
        "import sys, hilbert_head.check; sys.exit('flax' in sys.modules or 'tyro' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "backend"), [("cuda", "gpu"), ("tpu", "tpu")])
def test_an_accelerators_rounding_is_within_its_tolerance_and_no_other(platform, backend):
    def findings(backend):
        return numerics.on_a_head(300, 512, ONE_DEVICE, backend)

    with emulation.as_on(platform):
        assert [x for x in findings(backend) if not x.passed] == []
        assert not next(findings("cpu")).passed


@pytest.mark.slow(but="bound")
@pytest.mark.parametrize(
    ("factor", "measure"), [(1.0001, "diameter / bound"), (-1, "error"), (float("nan"), "error")]
)
def test_a_wrong_update_fails(factor, measure, monkeypatch, capsys):
    paced, on_a_head = hh.paced, numerics.on_a_head
    monkeypatch.setattr(
        hh, "paced", lambda *a, **k: optax.chain(paced(*a, **k), optax.scale(factor))
    )
    monkeypatch.setattr(numerics, "on_a_head", lambda *a: itertools.islice(on_a_head(*a), 2))
    monkeypatch.setattr(numerics, "on_hard_inputs", list)
    monkeypatch.setattr(timing, "optimizers", dict)
    assert check.main(["2500", "16"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith(f"| paced | {measure}") and "FAILED" in line for line in lines)


@pytest.mark.parametrize("size", ["9" * 13, str(10**400), "7" * 100_000], ids=len)
@pytest.mark.parametrize("first", [True, False])
def test_a_size_of_any_length_is_refused_in_one_line(size, first, capsys):
    assert check.main([size, "4"] if first else ["4", size]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "fits no device" in line and len(line) < 100


def test_a_head_that_does_not_fit_is_named(monkeypatch, capsys):
    assert check.main(["100000000", "65536"]) == 2
    assert "100000000 × 65536 head does not fit: the check needs about" in capsys.readouterr().err

    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(numerics, "on_a_head", exhausted)
    assert check.main(["2500", "16"]) == 2
    assert "does not fit: the memory ran out" in capsys.readouterr().err


@pytest.mark.parametrize("args", [["768"], ["0", "8"], ["50257x768"], ["1", "2", "3"]])
def test_a_bad_shape_is_refused(args, capsys):
    with pytest.raises(SystemExit, match="2"):
        check.main(args)
    assert "error: " in capsys.readouterr().err
