"""The fine-tuning study's machinery. The runs themselves are tested where PyTorch is installed."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import reference as ref

from benchmarks.finetune import __main__ as command
from benchmarks.finetune import curves, heads, protocol
from benchmarks.finetune.study import Study
from benchmarks.study.records import Records

# The second point is beaten by the third, and the last only by a mixture of the third and fourth.
POINTS = np.array([[4.0, 0.1], [3.5, 0.5], [3.2, 0.3], [3.0, 1.1], [3.1, 0.8]])


def test_the_frontier_drops_what_a_point_or_a_mixture_beats():
    assert curves.frontier(POINTS) == [3, 2, 0]
    assert curves.unbeaten(POINTS) == [0, 2, 3, 4]


@pytest.mark.parametrize("on_frontier", [[3.2, 0.3], [3.6, 0.2], [3.0, 5.0], [9.0, 0.1]])
@pytest.mark.parametrize("lead", [-0.05, 0, 0.05])
def test_the_lead_is_the_diagonal_distance_to_the_frontier(on_frontier, lead):
    assert curves.lead(np.array(on_frontier) - lead, POINTS) == pytest.approx(lead, abs=1e-3)


@pytest.mark.parametrize(("loss", "wanted"), [(3.1, 0.7), (3.6, 0.2), (2.0, 1.1), (5.0, 0.1)])
def test_forgetting_is_read_off_the_frontier(loss, wanted):
    assert curves.forgetting_at(loss, POINTS) == pytest.approx(wanted)


def test_the_rival_gets_at_least_our_trials():
    assert len(protocol.ARMS["tuned"].sweep) >= len(
        {*protocol.CANDIDATES, *protocol.ARMS["recipe"].sweep}
    ) + sum(map(len, protocol.VARIANTS.values()))


def test_the_tuning_seed_alone_chooses_what_the_others_repeat(tmp_path, capsys):
    best = protocol.ARMS["tuned"].sweep[-1]

    def record(run, seed):
        point = {"frozen": (4, 0.25), "adamw": (3.5, 1), "stateless": (3.75, 0.5)}.get(
            run.head, (4, 1)
        )
        if run == best:
            point = 3, 0.5
        elif run.head == "adamw" and run.factor != 1:  # It wins only where it must not count.
            point = (5, 5) if seed == protocol.TUNING_SEED else (0, 0)
        key = run._asdict() | {"options": dict(run.options), "seed": seed, "setting": "gpt2-far"}
        key["size"] = protocol.SETTINGS["gpt2-far"]
        return json.dumps({"run": key, "loss": point[0], "forgetting": point[1]})

    path, runs = tmp_path / "records", [x for arm in protocol.ARMS.values() for x in arm.sweep]
    path.write_text("\n".join(record(run, seed) for run in runs for seed in range(4)))
    study = Study(Records(path), stored=True)
    assert study.chosen("gpt2-far", "tuned") == [best]
    command.main(["summary", "--stored", "--records", str(path)])
    printed = capsys.readouterr().out
    assert "| gpt2-far | 0.250 | 0.625 | 0.500 | −20% ± 0% | 0 | −0.150 ± 0.000 |" in printed
    assert "Not run: gpt2-near" in printed


@pytest.mark.parametrize(("variant", "tied"), [("uncentred", True), ("hard_floor", False)])
def test_a_variant_differs_from_the_recipe_only_by_its_change(variant, tied):
    grads = ref.bursts(ref.small(), 3)
    options = {"relative_eps": 3.0 if variant == "uncentred" else 0.0}
    found = ref.steps(heads.build(variant, 0.1, False, 16, options), grads)
    wanted = ref.steps(heads.build("stateless", 0.1, tied, 16, options), grads)
    assert max(map(ref.error, found, wanted)) < 1e-3


def test_reach_on_a_real_gradient():
    update = ref.gpt2() + 0.1
    hidden = np.random.default_rng(0).standard_normal((64, update.shape[1]))
    wanted = ref.diameter(update), np.ptp(hidden @ update.astype("float64").T, axis=1).max()
    np.testing.assert_allclose(heads.reach(jnp.asarray(update), hidden), wanted, rtol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_a_run_with_adamw_on_the_head_is_pytorchs_own(tied):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    from benchmarks.finetune import runs

    def fresh():
        torch.manual_seed(0)
        sizes = {"vocab_size": 200, "n_embd": 16, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(**sizes, tie_word_embeddings=tied)
        return transformers.GPT2LMHeadModel(config).to(runs.DEVICE).eval()

    batches = np.random.default_rng(0).zipf(1.3, (10, 4, 17)) % 200
    start, ours, own = fresh(), fresh(), fresh()
    runs._train(ours, batches, protocol.Run("adamw", (), 1, seed=1))
    optimizer = torch.optim.AdamW(own.parameters(), weight_decay=1e-4)
    for step, batch in enumerate(torch.tensor(batches, device=runs.DEVICE)):
        optimizer.zero_grad()
        own(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(own.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = protocol.LEARNING_RATE * runs._schedule(step, 10)
        optimizer.step()
    moved = [(x.lm_head.weight - start.lm_head.weight).detach().cpu().numpy() for x in (ours, own)]
    assert ref.error(*moved) < 1e-3
