"""The code in the README, the docs and the docstrings runs, and does what its page says."""

import doctest
import functools
import inspect
import re
import shlex
import types
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
import reference as ref
from flax import traverse_util

import hilbert_head as hh
from hilbert_head.cli.train import commands, config

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
PAGES += [
    x for y in ("benchmarks", "integrations", "studies") for x in sorted(ROOT.glob(f"{y}/*.md"))
]
FUNCTIONS = [name for name in hh.__all__ if name.islower()]
HEAD = jnp.asarray(ref.small().T)
BODY = {"embed/embedding": HEAD.T, "mlp/kernel": HEAD[:, :32], "norm/scale": HEAD[:, 0]}
BOUND, BOUND_AT_768 = 2 * 16**0.5 * 3e-3, 2 * 768**0.5 * 3e-3
MODEL = BODY | {"lm_head/kernel": HEAD}


def blocks(path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", path.read_text(), re.M | re.S)


@functools.cache
def page(name):
    names = {}
    for block in blocks(ROOT / name, "python"):
        exec(block, names)
    return types.SimpleNamespace(**names)


def nested(flat):
    return traverse_util.unflatten_dict(flat, sep="/")


def first_step(tx, flat):
    tree = nested(flat)
    step = jax.jit(tx.update)(tree, tx.init(tree), tree)[0]
    return traverse_util.flatten_dict(nn.unbox(step), sep="/")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstrings_describe_every_argument_and_the_result(name):
    arguments, _ = inspect.getdoc(getattr(hh, name)).split("Args:")[1].split("Returns:")
    described = re.findall(r"^ {4}(\w+): ", arguments, re.M)
    assert set(inspect.signature(getattr(hh, name)).parameters) == set(described)


@pytest.mark.parametrize("name", sorted(set(hh.__all__) - set(FUNCTIONS)))
def test_every_class_and_field_is_described(name):
    kind = getattr(hh, name)
    if name.endswith("State"):
        fields = r"\W+".join(kind._fields)
        assert re.search(rf"`{name}`.* `{fields}`", (ROOT / "docs/state.md").read_text())
    else:
        assert tuple(re.findall(r"^ {4}(\w+): ", inspect.getdoc(kind), re.M)) == kind._fields


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstrings(name):
    names = {"hh": hh, "jax": jax, "jnp": jnp, "optax": optax}
    example = doctest.DocTestParser().get_doctest(getattr(hh, name).__doc__, names, name, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


def test_the_overview_has_every_function():
    assert set(FUNCTIONS) <= set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text()))


def test_the_changelog_starts_with_this_version():
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1] == hh.__version__


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_pages_run_and_their_links_and_commands_hold(path, tmp_path):
    if path.name != "codebases.md":
        page(str(path.relative_to(ROOT)))
    for target in re.findall(r"\]\(([^)]+)\)", path.read_text()):
        file, _, anchor = target.partition("#")
        linked = path.parent / file if file else path
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], target
    for block in blocks(path, "toml"):
        (tmp_path / "example.toml").write_text(block)
        config.load(tmp_path / "example.toml")
    for line in "".join(blocks(path, "sh")).replace("\\\n", "").splitlines():
        match shlex.split(line, comments=True):
            case ["hilbert-head", "train" | "compare" as name, *flags]:
                commands._parse(getattr(commands, name.title()), name, flags)


@pytest.mark.parametrize(
    ("name", "variable", "bound"),
    [
        ("README.md", "with_paced", BOUND),
        ("README.md", "chained", 0.75 * BOUND_AT_768),
        ("docs/pretraining.md", "tx", BOUND),
        ("docs/pretraining.md", "with_sinkhorn", 0.18 * BOUND),
        ("docs/pretraining.md", "with_muon", BOUND),
        ("docs/pretraining.md", "like_paced", BOUND_AT_768),
        ("docs/pretraining.md", "like_hilbert", 0.75 * BOUND_AT_768),
        ("docs/pretraining.md", "after_muon", 0.75 * BOUND_AT_768),
        ("docs/bound.md", "monitored", BOUND),
        ("docs/bound.md", "logged", BOUND),
    ],
)
def test_each_optimizer_bounds_its_head(name, variable, bound):
    step = first_step(getattr(page(name), variable), MODEL)["lm_head/kernel"]
    assert bound / 4 < ref.diameter(step.T) <= bound


def test_the_readmes_first_optimizer_is_lean_on_the_head_and_adamw_elsewhere():
    ours, adamw = (
        first_step(tx, MODEL) for tx in (page("README.md").tx, optax.adamw(3e-3, weight_decay=0.1))
    )
    decay = -3e-3 * 0.1 * HEAD.T
    assert ref.error(ours["lm_head/kernel"].T - decay, *ref.lean([HEAD.T], 3e-3)) < 1e-3
    chex.assert_trees_all_close(*({key: x[key] for key in BODY} for x in (ours, adamw)))


def test_named_tied_and_stacked_heads():
    heads = page("docs/heads.md")
    stack = jnp.stack([HEAD, 1000 * HEAD[::-1]])
    updates = [
        first_step(heads.named, BODY | {"readout": HEAD})["readout"].T,
        first_step(heads.tied, BODY)["embed/embedding"],
        *first_step(heads.stacked, BODY | {"lm_head/kernel": stack})["lm_head/kernel"].mT,
    ]
    assert all(BOUND / 4 < ref.diameter(update) <= BOUND for update in updates)
    for found, grad in zip(updates[2:], stack.mT, strict=True):
        assert ref.error(found, *ref.paced([grad], 3e-3)) < 1e-4


def test_the_log_line_is_the_one_shown(caplog):
    with caplog.at_level("INFO", "hilbert_head"):
        hh.with_paced_head(optax.adamw(3e-3), 3e-3, weight_decay=0).init(nested(MODEL))
    assert blocks(ROOT / "docs/heads.md", "text") == [f"{caplog.messages[-1]}\n"]


def test_the_documented_chain_is_paced():
    grads = [nested(MODEL | {"lm_head/kernel": x.T}) for x in ref.softmax_gradients(10, 300, 16)]
    chain = page("docs/pretraining.md").like_paced
    paced = hh.with_paced_head(optax.adamw(3e-3), 3e-3, weight_decay=0)
    for found, wanted in zip(
        *(ref.steps(tx, grads, grads[0]) for tx in (chain, paced)), strict=True
    ):
        found, wanted = found["lm_head"]["kernel"], wanted["lm_head"]["kernel"]
        assert ref.error(found * (16 / 768) ** 0.5, wanted) < 2e-4


def test_nats_both_ways():
    recipes, gain = page("docs/bound.md"), jnp.full(16, 2.0)

    def worst_case(tx):  # The hidden state has the largest norm, and lies along the farthest pair.
        return ref.diameter(first_step(tx, MODEL)["lm_head/kernel"].T) * 2 * 16**0.5

    clipped = hh.with_paced_head(optax.adamw(3e-3), 3e-3, weight_decay=0, clip=0.1)
    assert 0.9 < worst_case(clipped) / recipes.nats_per_step(3e-3, gain, clip=0.1) <= 1
    assert 0.009 < worst_case(recipes.within_budget(optax.adamw(3e-3), 0.01, gain)) <= 0.01


def test_muon_gets_the_stacked_kernels():
    stacked = {"layers/mlp/kernel": jnp.stack([HEAD[:, :32], 1000 * HEAD[:, 32:64]])}
    step = first_step(page("docs/pretraining.md").with_muon, MODEL | stacked)["layers/mlp/kernel"]
    for layer, grad in zip(step, stacked["layers/mlp/kernel"], strict=True):
        wanted = ref.unit(ref.newton_schulz(grad).reshape(1, -1))
        assert ref.error(-ref.unit(layer.reshape(1, -1)), wanted) < 0.02


def test_the_bias_recipe():
    step = first_step(page("docs/bound.md").with_bias, MODEL | {"lm_head/bias": HEAD[0]})
    assert 0.003 < ref.diameter(step["lm_head/bias"][:, None]) <= 0.004


@pytest.mark.parametrize("model", [MODEL, BODY], ids=["untied", "tied"])
def test_switching_from_adamw_keeps_the_body_the_schedule_and_the_row_rms(model):
    params, schedule = nested(model), optax.linear_schedule(1e-3, 0, 20)
    body = optax.adamw(schedule, b2=0.95)
    state = body.init(params)
    for _ in range(10):
        state = body.update(params, state, params)[1]
    tx, moved = page("docs/pretraining.md").switch(body, schedule, 0, state, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(moved, tx.init(params))
    halved = jax.tree.map(lambda x: x / 2, params)
    step, unswitched = tx.update(halved, moved, params)[0], body.update(halved, state, params)[0]
    rows = step.pop("lm_head")["kernel"].T if model is MODEL else step.pop("embed")["embedding"]
    (x,) = ref.row_rms([HEAD.T / 2], fisher=True, mean_square=ref.lengths(HEAD.T) ** 2, steps=10)
    (wanted,) = ref.limited([0.87 * x], 1, beta=0.4)
    assert ref.error(rows, -wanted * 16**0.5 * schedule(10)) < 0.01
    chex.assert_trees_all_close(step, {key: unswitched[key] for key in step}, rtol=1e-5)


def test_opening_a_checkpoint_in_an_earlier_layout(tmp_path):
    import orbax.checkpoint as ocp

    tx, params = page("README.md").with_paced, nested(MODEL)
    state = tx.update(params, tx.init(params), params)[1]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
    found = page("docs/state.md").migrated(tmp_path / "state", tx, params)
    chex.assert_trees_all_equal(found, state)


def test_adding_tokens():
    recipe, tx = page("docs/vocabulary.md"), page("docs/fine-tuning.md").tx
    state = tx.update(nested(MODEL), tx.init(nested(MODEL)), nested(MODEL))[1]
    grown, rows = recipe.with_new_rows(HEAD, [[3, 9, 9], [5]], 1), ref.wide(HEAD).T
    assert ref.error(grown.T, [*rows, (rows[3] + 2 * rows[9]) / 3, rows[5]]) < 1e-6
    chex.assert_trees_all_equal(recipe.with_new_rows(HEAD.T, [[3, 9, 9], [5]], 0), grown.T)
    params = nested(MODEL | {"lm_head/kernel": grown, "embed/embedding": grown.T})
    state = tx.update(params, recipe.grow(tx, state, params), params)[1]
    assert optax.tree.get(state, "LeanState").count == 2


def test_the_sharded_example():
    example = page("docs/scaling.md")
    assert example.updates["kernel"].sharding == example.grads["kernel"].sharding
    assert 0 < ref.diameter(jax.device_get(example.updates["kernel"]).T) <= 2 * 8 * 3e-3
