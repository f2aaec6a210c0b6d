from importlib.metadata import version

import jax
import pytest

from hilbert_head import cli
from hilbert_head.cli.files import InputError
from hilbert_head.cli.train import config, mesh, step

TEXTS = {
    "toml": 'data = "données"\nsteps = 7\n[adamw]\nlearning_rate = 3e-4\n',
    "yaml": "data: données\nsteps: 7\nadamw:\n  learning_rate: 3e-4\n",
    "json": '{"data": ["données"], "steps": 7,\n"adamw": {"learning_rate": 3e-4}}',
}


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_reads_as_people_save_it(tmp_path, suffix, encoding):
    path = tmp_path / f"run.{suffix}"
    path.write_bytes(TEXTS[suffix].replace("\n", "\r\n").encode(encoding))
    assert config.load(path) == config.Config(data=("données",), steps=7, adamw=config.AdamW(3e-4))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "[model]\nwidht = 3", "unknown key `widht` - at `model`"),
        ("a.toml", "steps = 0", "steps"),
        ("a.toml", "head = 'sgd'", "sgd"),
        ("a.toml", "clip = inf", "clip is inf"),
        ("a.toml", "steps = ", "Cannot parse"),
        ("a.yaml", "steps: 1\nsteps: 2", "'steps' is given twice"),
        ("a.yaml", "steps: 1:30", "1:30"),
        ("a.yaml", "- 1", "Expected `object`"),
        ("a.ini", "", "format"),
        ("a.json", '{"data": ' + "[" * 200_000, "nested"),
        ("a.yaml", "data: " + "[" * 5000, "nested"),
        ("a.toml", "data = " + "[" * 5000, "nested"),
        ("a.toml", "a." * 200_000 + "a = 1", "nested"),
        ("a.toml", "#" * 2**21, "limit of 1 MiB"),
        ("a.yaml", "a: &a [1]\nb: [" + "*a, " * 17 + "]", "aliases"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        config.load(name)


def test_an_empty_file_is_the_defaults_and_the_demo_only_tunes_adamw(tmp_path):
    (tmp_path / "empty.yaml").touch()
    assert config.load("empty.yaml") == config.Config()
    assert config.load("demo") == config.Config(adamw=config.AdamW(weight_decay=0))


@pytest.mark.parametrize("name", ["demo", "paper-190m", "paper-380m", "paper-640m"])
def test_lean_has_paceds_learning_rate(name):
    settings = config.load(name)
    assert settings.lean.learning_rate == settings.paced.learning_rate


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config nope", "paper-640m"),
        ("--steps -1", "steps"),
        ("--model.width 50", "even divisor"),
        ("--accumulate 3", "divide batch_size"),
        ("--mesh.fsdp 16", "8 devices"),
        ("--batch-size 6", "multiple"),
        ("--hosts.count 2", "hosts.coordinator"),
        ("--resume", "--out"),
        ("--out ftp://host/run", "gs://"),
        (f"--vocab-size {10**20}", "vocab_size"),
        (f"--model.width {10**20}", "model.width"),
        (f"--batch-size {10**20}", "batch_size"),
        ("--data", "no path"),
        ("--paced.no-carry --paced.beta 0.5", "paced.carry"),
    ],
)
def test_bad_flags(refusal, flags, message):
    assert message in refusal("train", *flags.split())


@pytest.mark.parametrize(
    ("name", "count"), [("190m", 185_680_896), ("380m", 379_184_640), ("640m", 639_797_248)]
)
def test_the_papers_parameter_counts(name, count):
    paper = config.load(f"paper-{name}")
    program = step.Program(paper, paper.vocab_size, mesh.build(config.Config(), jax.devices()[:1]))
    assert program.parameter_count == count


@pytest.mark.parametrize("number", ["0100", "1_00", "0x64"])
def test_a_yaml_number_is_never_octal(tmp_path, number):
    (tmp_path / "a.yaml").write_text(f"steps: {number}")
    assert config.load("a.yaml").steps == 100


def test_the_version(capsys):
    assert cli.main(["--version"]) == 0
    assert capsys.readouterr().out.split() == ["hilbert-head", version("hilbert-head")]
