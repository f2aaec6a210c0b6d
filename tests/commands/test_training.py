"""The trainer, in this process and in real child processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference as ref
from flax import nnx
from msgspec.structs import replace

import hilbert_head as hh
from hilbert_head import cli
from hilbert_head.cli import hub
from hilbert_head.cli.audit import sources
from hilbert_head.cli.files import InputError
from hilbert_head.cli.train import config, data, loop, mesh, model, optimizer, run_folder, step
from hilbert_head.cli.train.model import Decoder

SETTINGS = {
    "vocab_size": 288, "steps": 30, "batch_size": 8, "context": 16, "eval_every": 5,
    "eval_batches": 2, "checkpoint_every": 5, "loss_tokens": 32,
    "model": {"layers": 1, "width": 16, "head_width": 8},
    "head": "hilbert", "hilbert": {"max_shift": 0.0}, "mesh": {"data": 1},
}  # fmt: skip


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("training")
    np.save(home / "tokens.npy", np.frombuffer(Path(json.decoder.__file__).read_bytes(), np.uint8))
    (home / "run.json").write_text(json.dumps(SETTINGS | {"data": str(home / "tokens.npy")}))
    return home


def start(home, out, *flags, devices=1):
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_COMPILATION_CACHE_DIR": str(home / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [
        "-m",
        "hilbert_head.cli",
        "train",
        "--config",
        home / "run.json",
        "--out",
        out,
        *flags,
    ]
    return subprocess.Popen([sys.executable, *map(str, command)], env=environment)


def finish(*processes):
    try:
        assert [process.wait(300) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


def stored_rows(path, tensor=None):
    return sources.load(hub.Home(str(path)), tensor, None, None).rows


def losses(path):
    return [
        (r["step"], r["train_loss"], r["val_loss"]) for r in run_folder.read_records(Path(path))
    ]


@pytest.fixture(scope="module")
def unbroken(home):
    finish(start(home, home / "unbroken", "--hilbert.max-shift", "0.3"))
    return home / "unbroken"


@pytest.fixture(scope="module")
def plain(home):
    """Without separation, whose blocks depend on the mesh."""
    return loop.train(replace(config.load(home / "run.json"), out=str(home / "plain")))


@pytest.mark.slow
def test_killed_runs_resume_bit_for_bit(home, unbroken):
    flags = "--hilbert.max-shift", "0.3", "--resume"
    # Before the first step, in the middle of a save, and between saves.
    for sign in ("config.json", "checkpoints/10.*", "checkpoints/20"):
        process, deadline = start(home, "run", *flags), time.monotonic() + 300
        while (
            not any(Path("run").glob(sign))
            and process.poll() is None
            and time.monotonic() < deadline
        ):
            time.sleep(0.001)
        process.kill()
        assert process.wait() == -9
    finish(start(home, "run", *flags))
    assert Path("run/metrics.jsonl").read_text() == (unbroken / "metrics.jsonl").read_text()
    for tensor in ("lm_head/kernel", "embed/embedding"):
        np.testing.assert_array_equal(stored_rows("run", tensor), stored_rows(unbroken, tensor))


def two_hosts():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return "--hosts.coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--hosts.count", 2


def wait_for(path, *jobs):
    deadline = time.monotonic() + 300
    while not Path(path).exists():
        assert time.monotonic() < deadline and all(job.poll() is None for job in jobs)
        time.sleep(0.001)


@pytest.mark.slow
def test_two_processes_match_one(home, plain):
    flags = *two_hosts(), "--mesh.fsdp", 2, "--mesh.tensor", 2
    finish(*(start(home, "run", *flags, "--hosts.index", i, devices=2) for i in range(2)))
    np.testing.assert_allclose(losses("run"), losses(plain.path), rtol=2e-3)


@pytest.mark.slow
def test_sigterm_to_one_host_saves_one_step_on_all(home):
    flags = *two_hosts(), "--checkpoint-every", 100_000, "--steps", 100_000, "--mesh.fsdp", 2
    jobs = [start(home, "run", *flags, "--hosts.index", i) for i in range(2)]
    try:
        wait_for("run/metrics.jsonl", *jobs)
        jobs[1].terminate()
        assert [job.wait(120) for job in jobs] == [143, 143]
    finally:
        for job in jobs:
            job.kill()
    (saved,) = Path("run/checkpoints").iterdir()
    assert int(saved.name) >= 5
    assert np.isfinite(stored_rows("run")).all()


@pytest.mark.slow
def test_a_live_run_keeps_its_folder_and_sigterm_loses_nothing(home, unbroken, refusal):
    job = start(home, "run", "--hilbert.max-shift", "0.3", "--checkpoint-every", 1000)
    try:
        wait_for("run/config.json", job)
        job.send_signal(signal.SIGSTOP)
        assert "in use" in refusal("train", "--out", "run", "--resume")
        assert "in use" in refusal("train", "--config", home / "run.json", "--out", "run")
        job.terminate()
        job.send_signal(signal.SIGCONT)
        assert job.wait(300) == 143
    finally:
        job.kill()
    assert Path("run/checkpoints/1").is_dir()
    finish(start(home, "run", "--hilbert.max-shift", "0.3", "--resume"))
    assert Path("run/metrics.jsonl").read_text() == (unbroken / "metrics.jsonl").read_text()


def test_each_device_reads_only_its_share(home):
    settings = replace(config.load(home / "run.json"), mesh=config.Mesh(2, 2), accumulate=2)
    windows, asked = data.load(settings).train, []
    whole, read = windows.read(range(8, 16)), windows.read
    windows.read = lambda positions: asked.append(positions) or read(positions)
    batch = loop.read_batch(step.Program(settings, 288, mesh.build(settings)), windows, 1)
    np.testing.assert_array_equal(np.reshape(jax.device_get(batch), whole.shape), whole)
    assert sorted(map(list, asked)) == [[i] for i in range(8, 16)]


@pytest.mark.slow
def test_a_diverged_run_keeps_its_checkpoint_and_resumes_on_another_mesh(home, plain):
    def breaks(settings):
        fault = optax.scale_by_schedule(lambda count: jnp.where(count == 14, jnp.nan, 1.0))
        return optax.chain(optimizer.head_optimizer(settings), fault)

    settings = replace(plain.program.config, out="broken")
    with pytest.raises(loop.DivergedError, match=r"nan at step 15\. Step 10 is kept"):
        loop.train(settings, head=breaks)
    assert np.isfinite(stored_rows("broken")).all()

    subprocess.run(["cp", "-r", plain.path, "moved"], check=True)
    subprocess.run(["rm", "-r", "moved/checkpoints/30"], check=True)
    flags = "--resume --out moved --mesh.data 2 --mesh.fsdp 2 --mesh.tensor 2 --accumulate 2"
    assert cli.main(["train", *flags.split()]) == 0
    np.testing.assert_allclose(losses("moved"), losses(plain.path), rtol=1e-4)


def test_a_folder_is_never_overwritten(home, plain, refusal):
    before = (plain.path / "metrics.jsonl").read_text()
    assert "--resume" in refusal("train", "--config", home / "run.json", "--out", plain.path)
    assert "seed = 0, not 1" in refusal("train", "--out", plain.path, "--resume", "--seed", 1)
    np.save("other.npy", np.arange(5000) % 200)
    assert "other data" in refusal("train", "--out", plain.path, "--resume", "--data", "other.npy")
    assert "no run" in refusal("train", "--config", home / "run.json", "--out", ".", "--resume")
    assert (plain.path / "metrics.jsonl").read_text() == before


@pytest.mark.parametrize(
    ("dtype", "tolerance", "options"),
    [
        ("float32", 1e-6, {}),
        ("bfloat16", 2e-2, {}),
        ("float32", 3e-6, {"tied": True, "soft_cap": 2.0, "z_loss": 0.01}),
    ],
)
def test_the_chunked_gradient_is_the_models(plain, dtype, tolerance, options):
    shape = config.Model(1, 16, 8, True, **options)
    graph = nnx.graphdef(Decoder(shape, 288, jnp.float32, nnx.Rngs(0)))
    params = {k: x for k, x in plain.state.params.items() if not (shape.tied and k == "lm_head")}
    tokens = np.random.default_rng(0).integers(288, size=(8, 17), dtype=np.int32)

    def loss(params):
        logits = nnx.merge(graph, params)(tokens[:, :-1])
        plain = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
        return plain + shape.z_loss * jnp.mean(jax.nn.logsumexp(logits, -1) ** 2), plain

    settings = replace(plain.program.config, accumulate=2, dtype=dtype, model=shape)
    found = step.Program(settings, 288, plain.program.mesh).gradient(
        params, tokens.reshape(2, 4, 17)
    )
    errors = jax.tree.map(ref.error, found[::-1], jax.jit(jax.grad(loss, has_aux=True))(params))
    assert max(jax.tree.leaves(errors)) < tolerance


def test_a_frequent_tokens_gradient_is_summed_in_float32():
    def gradient(dtype):
        decoder = Decoder(config.Model(1, 16, 8), 9, dtype, nnx.Rngs(0))
        graph, params = nnx.split(decoder)
        total = jax.grad(lambda p: nnx.merge(graph, p).hidden(tokens)[..., 0].astype(float).sum())
        return nnx.to_pure_dict(jax.jit(total)(params))["embed"]["embedding"]

    tokens = np.zeros((512, 8), np.int32)
    assert ref.error(gradient(jnp.bfloat16), gradient(jnp.float32)) < 0.03


def test_long_attention_is_exact_and_never_holds_all_scores():
    def gradient(attend):
        return jax.jit(jax.grad(lambda qkv: jnp.sin(attend(*qkv)).sum()))

    qkv = ref.gaussian(3 * 600, 16).reshape(3, 1, 600, 2, 8)
    whole = gradient(lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True))
    assert ref.error(gradient(model._attend)(qkv), whole(qkv)) < 1e-5
    long = gradient(model._attend).lower(np.zeros((3, 1, 8192, 1, 8), "float32")).compile()
    assert long.memory_analysis().temp_size_in_bytes < 8192**2 * 4 / 4


def test_bfloat16_attention_names_no_algorithm_that_a_t4_lacks():
    qkv = jnp.asarray(ref.gaussian(3 * 32, 16).reshape(3, 1, 32, 2, 8), "bfloat16")
    attend = jax.jit(model._attend)
    assert "algorithm" not in attend.trace(*qkv).lower(lowering_platforms=("cuda",)).as_text()
    wanted = jax.nn.dot_product_attention(*qkv.astype("float32"), is_causal=True)
    assert ref.error(attend(*qkv), wanted) < 0.01


@pytest.mark.slow(but="paced")
@pytest.mark.parametrize("head", ["paced", "lean", "rownorm"])
def test_a_tied_model_trains_and_is_inspected_as_tied(home, capsys, head):
    command = ["train", "--config", str(home / "run.json"), "--model.tied", "--mesh.fsdp", "2"]
    assert cli.main([*command, "--head", head, "--out", "run"]) == 0
    assert losses("run")[-1][2] < losses("run")[0][2] - 0.3
    assert "embed/embedding, 288 tokens (axis 0) × 16, tied" in (
        cli.main(["inspect", "run"]) or capsys.readouterr().out
    )


def test_the_loss_never_holds_all_logits():
    settings = config.Config(
        batch_size=64, context=64, model=config.Model(1, 16, 8), mesh=config.Mesh(1)
    )
    program = step.Program(settings, 50_000, mesh.build(settings))
    compiled = program.gradient.lower(
        program.abstract_state.params, program.abstract_batch
    ).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * 64 * 50_000 * 4 / 3


@pytest.mark.slow
def test_compare(home, capsys, refusal):
    heads = "paced", "lean", "rownorm", "adamw", "muon"
    flags = "--heads", *heads, "--out", "all", "--checkpoint-every", "0"
    assert cli.main(["compare", "--config", str(home / "run.json"), *flags, "--steps", "15"]) == 0
    table = capsys.readouterr().out
    for head in heads:
        records = run_folder.read_records(Path("all", head))
        assert records[-1]["val_loss"] < records[0]["val_loss"] < np.log(288)
        assert 0 < records[-1]["closest_pair"] < records[-1]["step_diameter"]
        assert f"{records[-1]['val_loss']:.4f}" in table
        assert config.load(f"all/{head}/config.json").head == head
    assert Path("all/compare.png").read_bytes().startswith(b"\x89PNG")
    assert "not empty" in refusal("compare", "--config", home / "run.json", "--out", "all")


@pytest.mark.slow
@pytest.mark.parametrize("tied", [[], ["--model.tied"]], ids=["untied", "tied"])
def test_sinkhorn_trains_within_its_bound(home, tied):
    flags = ["--head", "sinkhorn", "--sinkhorn.learning-rate", "0.05", "--out", "run", *tied]
    assert cli.main(["train", "--config", str(home / "run.json"), *flags]) == 0
    assert losses("run")[-1][2] < losses("run")[0][2] - 0.3
    widest = max(record["step_diameter"] for record in run_folder.read_records(Path("run")))
    assert 0.5 < widest / (2 * 0.18 * 16**0.5 * 0.05) <= 1


def test_relative_eps_reaches_the_head():
    grad = {"kernel": ref.small().T}
    settings = config.build({"paced": {"relative_eps": 2}, "head": "paced"})
    found = ref.once(optimizer.head_optimizer(settings), grad)["kernel"]
    lr = float(optimizer.schedule(settings.paced.learning_rate, settings)(0))
    assert ref.error(found.T, *ref.paced([ref.small()], lr, relative_eps=2)) < 1e-4
    with pytest.raises(InputError, match="relative_eps"):
        config.build({"paced": {"relative_eps": -1}})


@pytest.mark.parametrize("tied", [False, True])
def test_leans_settings_reach_the_head(tied):
    section = {"learning_rate": 0.5, "weight_decay": 0.3}
    settings = config.build({"lean": section, "head": "lean", "model": {"tied": tied}})
    head = {"kernel": ref.small().T}
    wanted = hh.lean(optimizer.schedule(0.5, settings), weight_decay=0.3)
    found = optimizer.head_optimizer(settings)
    np.testing.assert_equal(*(ref.steps(tx, [head], head) for tx in (found, wanted)))


@pytest.mark.slow
def test_a_lean_run_resumes_bit_for_bit(home):
    command = ["train", "--config", str(home / "run.json"), "--head", "lean", "--out", "run"]
    assert cli.main(command) == 0
    unbroken = losses("run")
    shutil.rmtree("run/checkpoints/30")
    assert cli.main(["train", "--out", "run", "--resume"]) == 0
    assert Path("run/checkpoints/30").is_dir() and losses("run") == unbroken


def test_an_unknown_head_is_an_error():
    with pytest.raises(InputError, match=r"no head 'lion'\. Choose from paced"):
        optimizer.head_optimizer(replace(config.Config(), head="lion"))


@pytest.mark.slow
def test_a_run_resumes_whatever_the_other_heads_settings_are(home, refusal):
    command = ["train", "--config", str(home / "run.json"), "--out", "run", "--head", "paced"]
    command += ["--steps", "5", "--mesh.fsdp", "2", "--resume"]
    assert cli.main(command) == 0
    assert cli.main([*command, "--hilbert.beta", "0.5"]) == 0
    assert "paced.beta" in refusal(*command, "--paced.beta", "0.5")


def test_inspect_reads_a_run_and_its_checkpoints(plain, capsys):
    assert cli.main(["inspect", str(plain.path / "checkpoints/25"), str(plain.path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["vocab_size"], report["width"], report["tensor"]) == (288, 16, "lm_head/kernel")
    rate = optimizer.schedule(plain.program.config.hilbert.learning_rate, plain.program.config)
    assert rate(29) < report["diameter"] <= sum(map(rate, range(25, 30)))
