"""`inspect` finds the head of checkpoints as they are published, or says why there is none."""

import json
import re
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import reference as ref
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

from hilbert_head import cli

TABLE, HEAD, SQUARE = ref.gaussian(96, 16), 3 * ref.gaussian(96, 16, seed=1), ref.gaussian(16, 16)
BLOCK = {"model.layers.0.self_attn.q_proj.weight": SQUARE}
BODY = BLOCK | {"model.embed_tokens.weight": TABLE}
UNTIED = BODY | {"lm_head.weight": HEAD}
TIED, NOT_TIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}


def save(folder, tensors, config=None, name="model.safetensors", tokens=()):
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file({k: np.ascontiguousarray(x) for k, x in tensors.items()}, Path(folder, name))
    if config:
        Path(folder, "config.json").write_text(json.dumps(config))
    if tokens:
        words = {word: i for i, word in enumerate(tokens)}
        Tokenizer(models.WordLevel(words, "?")).save(f"{folder}/tokenizer.json")
    return str(folder)


def save_shards(folder):
    first, second = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))
    save(folder, BODY, name=first)
    save(folder, {"lm_head.weight": HEAD}, name=second)
    index = {"weight_map": dict.fromkeys(BODY, first) | {"lm_head.weight": second}}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
    return f"{folder}/{first}", f"{folder}/{second}"


@pytest.fixture
def measures(capsys):
    def check(rows, *args, tied=False):
        assert cli.main(["inspect", *args, "--json"]) == 0
        printed = capsys.readouterr()
        report = json.loads(printed.out)
        assert (report["vocab_size"], report["tied"]) == (len(rows), tied)
        assert report["diameter"] == pytest.approx(ref.diameter(rows), rel=1e-4)
        return printed.err

    return check


@pytest.mark.parametrize(
    ("tensors", "config", "rows", "tied"),
    [
        (
            {"shared.weight": TABLE, "decoder.block.0.relative_attention_bias.weight": SQUARE},
            TIED,
            TABLE,
            True,
        ),
        (
            BODY | {"model.embed_tokens_per_layer.weight": np.tile(HEAD, 4)},
            {"text_config": TIED},
            TABLE,
            True,
        ),
        (
            UNTIED
            | {"model.layers.1.lm_head.weight": HEAD, "model.layers.1.embed_tokens.weight": TABLE},
            None,
            HEAD,
            False,
        ),
        (BLOCK | {"lm_head.weight": TABLE}, TIED, TABLE, True),
        (BODY | {"pooler.weight": SQUARE}, {"architectures": ["BertForMaskedLM"]}, TABLE, True),
    ],
    ids=["T5", "per-layer table", "copied head", "table stored as the head", "tied by default"],
)
def test_the_head_is_found(measures, tensors, config, rows, tied):
    assert not measures(rows, save("m", tensors, config), tied=tied)


BART = {"final_logits_bias": np.zeros((1, 96), "float32")}
for side in ("encoder", "decoder"):
    BART[f"model.{side}.embed_positions.weight"] = HEAD[:34]
    BART[f"model.{side}.layers.0.fc1.weight"] = HEAD[:64]
COPIES = ["model.shared", "model.encoder.embed_tokens", "model.decoder.embed_tokens", "lm_head"]
SEQ2SEQ = {"architectures": ["BartForConditionalGeneration"]}


@pytest.mark.parametrize("config", [None, SEQ2SEQ], ids=["no config", "config"])
@pytest.mark.parametrize("copies", [COPIES[:1], COPIES[2:3], COPIES[:3], COPIES], ids="+".join)
def test_barts_layout(measures, copies, config):
    tensors = BART | {f"{name}.weight": TABLE for name in copies}
    measures(TABLE, save("tied", tensors, config), tied=True)
    measures(HEAD, save("untied", tensors | {"lm_head.weight": HEAD}, config))


def test_a_table_of_positions_may_be_as_long_as_the_vocabulary(measures):
    tensors = BART | {"model.shared.weight": TABLE, "model.decoder.embed_positions.weight": HEAD}
    measures(TABLE, save("m", tensors, SEQ2SEQ), tied=True)


@pytest.mark.parametrize("other", [{}, {"model.decoder.ngram_embeddings.weight": HEAD[:4]}])
def test_a_tied_table_that_is_stored_as_the_head_alone(measures, other):
    tensors, config = BART | other | {"lm_head.weight": TABLE}, SEQ2SEQ | {"vocab_size": 96}
    measures(TABLE, save("tied", tensors, config), tied=True)
    measures(TABLE, save("untied", tensors, config | NOT_TIED))


@pytest.mark.parametrize("stack", ["", "layers."])
@pytest.mark.parametrize("last", [HEAD, TABLE], ids=["untied", "tied"])
def test_a_stack_of_unnamed_layers(measures, stack, last):
    tensors = {f"{stack}{i}.weight": x for i, x in enumerate([TABLE, SQUARE, last])}
    measures(last, save("m", tensors), tied=last is TABLE)


def test_a_refusal_lists_the_token_table_last(refusal):
    tensors = {"a_embed.weight": TABLE, "b.weight": HEAD, "c.weight": HEAD}
    message = refusal("inspect", save("m", tensors, TIED))
    assert re.findall(r"'(\w+)\.weight'", message)[-1] == "a_embed"


@pytest.mark.parametrize("name", ["layers.0.self_attn.q_proj", "layers/0/self_attn/q_proj"])
def test_a_tensor_in_a_blocks_shard_is_named_in_either_spelling(measures, name):
    shards = {"a.safetensors": BLOCK, "b.safetensors": {"lm_head.weight": HEAD}}
    for file, tensors in shards.items():
        save("m", tensors, name=file)
    places = {tensor: file for file, tensors in shards.items() for tensor in tensors}
    Path("m/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    measures(SQUARE, "m", "--tensor", name)


def test_an_orbax_checkpoint_with_dotted_keys_has_its_optimizer_left_out(measures):
    state = {f"{x}.lm_head.weight": TABLE for x in ("opt_state.0.mu", "optimizer.average")}
    with ocp.PyTreeCheckpointer() as writer:
        writer.save(Path("m").resolve(), state | UNTIED)
    measures(HEAD, "m")


def test_a_tie_that_nothing_confirms_is_said_to_be_so(measures):
    assert "No config.json confirms" in measures(TABLE, save("m", BODY), tied=True)


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        (BODY | {"lm_head.qweight": np.zeros((2, 96), "int32")}, None, "quantised"),
        (BODY | {"lm_head.weight_packed": np.zeros((96, 8), "uint8")}, TIED, "quantised"),
        (BODY, {"architectures": ["LlamaForSequenceClassification"]} | TIED, "classifier"),
        (BODY, {"architectures": ["XLMRobertaForSequenceClassification"]}, "classifier"),
        (BODY, {"architectures": ["SmolLM3Model"]}, "bare body"),
        (BODY | {"score.weight": HEAD[:1]}, None, "classifier"),
        (BODY | {"fc.weight": SQUARE}, None, "draft"),
        (BODY | {"model.layers.0.q_proj.lora_A.weight": SQUARE[:2]}, None, "adapter"),
        (BODY, NOT_TIED, "not tied"),
        ({"model.embed_tokens.weight": TABLE}, None, "nothing but"),
        (UNTIED, {"vocab_size": 192}, "vocab_size of 192"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_absence_is_no_tie(refusal, tensors, config, message):
    assert message in refusal("inspect", save("m", tensors, config))


def test_a_lone_shard(measures, refusal):
    first, second = save_shards("m")
    measures(HEAD, second)
    assert "lm_head.weight is in the shard model-00002" in refusal("inspect", first)
    Path("m/model.safetensors.index.json").unlink()
    Path(second).unlink()
    assert "one shard" in refusal("inspect", first)
    assert "one shard" in refusal("inspect", "m")


def test_padding_is_left_out(measures):
    measures(HEAD[:90], save("a", UNTIED, tokens=[f"w{i}" for i in range(90)]))
    measures(HEAD[:50], "a", "--vocab-size", "50")


@pytest.mark.parametrize(
    ("head", "options", "message"),
    [
        (TABLE, {}, "unrelated"),
        (HEAD, {"config": {"model_type": "gpt_neox"}}, "different models"),
        (HEAD, {"tokens": [f"b{i}" for i in range(96)]}, "different tokenizers"),
    ],
)
def test_unrelated_heads_are_not_subtracted(refusal, head, options, message):
    save("a", UNTIED, {"model_type": "llama"}, tokens=[f"a{i}" for i in range(96)])
    assert message in refusal("inspect", "a", save("b", {"lm_head.weight": head}, **options))


def test_an_orbax_checkpoint_of_which_only_the_head_is_read(measures, monkeypatch):
    def state(head):
        params = {"token_embedder": {"embedding": TABLE}, "layers": [SQUARE, SQUARE]}
        params["decoder"] = {"logits_dense": {"kernel": head.T.copy()}}
        return {"params": {"params": params}, "opt_state": optax.adam(1).init(params), "step": 3}

    with ocp.PyTreeCheckpointer() as writer:
        for step, head in ((9, HEAD + TABLE), (10, HEAD)):
            writer.save(Path(f"job/checkpoints/{step}/items").resolve(), state(head))
    read, kind = [], ocp.type_handlers.NumpyHandler
    deserialize = kind.deserialize
    monkeypatch.setattr(
        kind,
        "deserialize",
        lambda self, infos, args: read.extend(infos) or deserialize(self, infos, args),
    )
    for path in ("job", "job/checkpoints/10", "job/checkpoints/10/items"):
        measures(HEAD, path)
    measures(TABLE, "job/checkpoints/9", "job/checkpoints/10")
    assert {info.name for info in read} == {"params.params.decoder.logits_dense.kernel"}


def test_revisions_and_a_subfolder_from_the_cache_alone(measures, refusal, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("hub").resolve()))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    early, late = "a" * 40, "b" * 40
    save_shards(f"hub/models--owner--model/snapshots/{early}/inner")
    save(f"hub/models--owner--model/snapshots/{late}/inner", {"lm_head.weight": HEAD + TABLE})
    Path("hub/models--owner--model/refs").mkdir()
    Path("hub/models--owner--model/refs/step1").write_text(early)
    flags = "owner/model", "--subfolder", "inner", "--revision", "step1"
    assert "the cache has no tokenizer.json" in measures(HEAD, *flags)
    measures(TABLE, *flags, "--later-revision", late)
    assert "did not serve" in refusal("inspect", "owner/model")
