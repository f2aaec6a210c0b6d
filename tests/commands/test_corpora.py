"""Datasets as they are published: their formats, their folders and their tokenizers."""

import bz2
import csv
import gzip
import json
import os
import resource
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest
from test_data import IDS, load, tokens, write
from tokenizers import Tokenizer, models, pre_tokenizers

from hilbert_head.cli.files import InputError
from hilbert_head.cli.train.data import selection
from hilbert_head.cli.train.data.documents import Source

DOCUMENTS = [f'No. {i}; "naïve", 你好\n\tand a second line' for i in range(40)]
ROWS = [{"id": i, "text": text} for i, text in enumerate(DOCUMENTS)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


def written(writer, *options, **more):
    writer(pyarrow.Table.from_pylist(ROWS), sink := pyarrow.BufferOutputStream(), *options, **more)
    return sink.getvalue().to_pybytes()


CSV, PARQUET = written(pyarrow.csv.write_csv), written(pyarrow.parquet.write_table)
SEMICOLONS = written(pyarrow.csv.write_csv, pyarrow.csv.WriteOptions(delimiter=";"))
FORMATS = {
    "a.jsonl.zst": pyarrow.compress(LINES, "zstd", asbytes=True),
    "a.jsonl.bz2": bz2.compress(LINES),
    "a.json.gz": gzip.compress(LINES),
    "array.json": json.dumps(ROWS, indent=1, ensure_ascii=False).encode("utf-16"),
    "compact.json": json.dumps(ROWS).encode(),
    "indented.json": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "a.csv": CSV,
    "blank-lines.csv": SEMICOLONS + b"\n   \n;\n",
    "excel.CSV": SEMICOLONS.decode()
    .replace("text", "Text")
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "a.tsv.gz": gzip.compress(
        written(pyarrow.csv.write_csv, pyarrow.csv.WriteOptions(delimiter="\t"))
    ),
    "a.parquet": PARQUET,
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_table_gives_its_text_column_and_its_folder_nothing_else(name, capsys):
    write(f"set/data/{name}", FORMATS[name])
    write("set/README.md", b"# A card")
    write("set/counts.json", b'{"rows": 40}')
    for corpus in (load("set"), load(f"set/data/{name}")):
        text = corpus.tokenizer.decode(tokens(corpus).tolist(), skip_special_tokens=False)
        assert text.split("<|endoftext|>") == [*DOCUMENTS, ""]
    printed = capsys.readouterr().err
    assert f"Training on: 'set/data/{name}'" in printed
    assert "Left out, as metadata: 'set/README.md', 'set/counts.json'" in printed


def chosen(names, *paths):
    for name in names.split():
        content = {
            ".jsonl": LINES,
            ".parquet": PARQUET,
            ".csv": CSV,
            ".arrow": b"\xff" * 4 + bytes(9) + b"a",
        }
        write(f"set/{name}", content.get(Path(name).suffix, b"words " * 999))
    splits = selection.select(paths or ("set",), "text").splits.values()
    return [" ".join(os.path.relpath(x.path, "set") for x in split) for split in splits]


@pytest.mark.parametrize(
    ("train", "validation", "test", "others"),
    [
        ("data/train-0.parquet", "data/validation-0.parquet", "data/test-0.parquet", "README.md"),
        ("train/0.jsonl", "dev/0.jsonl", "test/0.jsonl", "dataset_info.json LICENSE"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw", "README"),
        ("contest.jsonl notes.txt", "", "", ""),
        ("0.ds 1.ds", "", "", "0.ds.metadata 0.ds.index"),
        # Source code and notes have no splits, and their READMEs are text like any other.
        ("README.md package.json test/test_a.py train.py words.csv", "", "", ""),
        ("README.md blood-test.txt diary.txt", "", "", ""),
        ("dog-training.txt driving-test.txt shop.txt", "", "", ""),
        ("extra.txt plays_train.txt", "val.txt", "", ""),
        ("extra.txt wiki.train.txt", "wiki.valid.txt", "", ""),
        ("train/a.txt train/lorem_ipsum.txt", "valid/b.txt", "", "SHA256SUMS checksums.txt"),
    ],
)
def test_what_a_folder_is_trained_on(train, validation, test, others):
    assert chosen(f"{train} {validation} {test} {others}") == [train, validation, test]


def test_files_that_a_shell_expanded_have_splits_too_unless_one_was_picked():
    names = "README.md test.jsonl train.jsonl"
    assert chosen(names, *(f"set/{x}" for x in names.split())) == ["train.jsonl", "", "test.jsonl"]
    assert chosen(names, "set/test.jsonl") == ["test.jsonl", "", ""]


@pytest.mark.parametrize(
    ("names", "message"),
    [("a.parquet notes.txt", "unclear"), ("README.md state.json a.arrow", r"a\.arrow")],
)
def test_a_doubtful_folder_is_refused(names, message):
    with pytest.raises(InputError, match=message):
        chosen(names)


def test_a_test_split_alone_is_no_corpus(refusal):
    chosen("README.md test.jsonl")
    assert "validation or test" in refusal("train", "--data", "set")


def test_links_are_followed_once():
    write("elsewhere/b.txt", b"b")
    write("set/a.txt", b"a")
    for name, target in {"more": "../elsewhere", "loop": ".", "gone.txt": "nowhere"}.items():
        Path("set", name).symlink_to(target)
    assert chosen("") == ["a.txt more/b.txt", "", ""]


def test_the_end_of_text_is_the_tokenizers_own_or_is_asked_for():
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "</s>": 1, "<eos>": 2, "<stop>": 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    write("words/tokenizer.json", tokenizer.to_str().encode())

    def ids(**options):
        return set(tokens(load(write("a.jsonl", LINES), tokenizer="words", **options)))

    with pytest.raises(InputError, match="--end-token"):
        ids()
    assert (ids(end_token="<eos>"), ids(end_token="")) == ({0, 2}, {0})
    write("words/tokenizer_config.json", b'{"eos_token": {"content": "<stop>"}}')
    assert ids() == {0, 3}


def test_a_bomb_is_refused():
    bomb = write("a.txt.gz", gzip.compress(b"a " * 2**22) * 9)
    with pytest.raises(InputError, match="unpacks to over 500 times"):
        load(bomb)


@pytest.mark.parametrize("line_end", ["\n", " "])
def test_a_long_file_streams_in_pieces_that_end_where_tokens_do(line_end):
    text = f"some words{line_end}" * 2**21
    source = Source(Path(write("a.txt", text.encode())), None)
    tracemalloc.start()
    starts = {piece[:5] for piece in source.pieces() if piece}
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(text) / 8
    assert starts <= {"some ", " some", " word"}
    assert "".join(filter(None, source.pieces())) == text


def test_many_shards_need_few_open_files():
    for i in range(300):
        write(f"set/{i}.bin", IDS.astype("<u2").tobytes())
        np.save(f"set/{i}.npy", IDS)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50, limits[1]))
    try:
        batch = load("set").train.read(range(2000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (np.diff(batch) % 300 == 7).all()


def test_a_title_above_a_header_is_named():
    write("a.csv", b"Monthly report\n" + CSV)
    with pytest.raises(InputError, match=r"Monthly report.*Remove any lines above"):
        load("a.csv")


def documents(name):
    sources = selection.select((name,), "text").splits["train"]
    text = "".join("\0" if x is None else x for source in sources for x in source.pieces())
    return text.split("\0")[:-1]


@pytest.mark.parametrize("first", range(2**16 - 16, 2**16 - 8))
@pytest.mark.parametrize("dump", [json.dumps, lambda rows: "".join(map(json.dumps, rows))])
def test_json_on_one_line_is_read_wherever_its_records_end(first, dump):
    texts = ["a" * first, "b" * 200_000, "c"]
    write("set/a.json", dump([{"text": text} for text in texts]).encode())
    write("set/index.json", b'[{"text": "d"}]')
    assert documents("set") == [*texts, "d"]


def test_a_json_array_takes_the_records_that_json_lines_take():
    record = {"text": "a\ude00", "score": float("nan")}
    write("a.jsonl", json.dumps(record).encode())
    write("a.json", json.dumps([record], indent=1).encode())
    assert documents("a.json") == documents("a.jsonl") == ["a?"]


@pytest.mark.parametrize(
    "texts",
    [['"It was dark.', "It rained.", 'So it ended."'], ['"Stop," she said.', '"Go."'], ['a "b" c']],
)
def test_a_quotation_mark_in_a_tsv_is_text_unless_the_file_is_quoted(texts):
    lines = "".join(f"{i}\t{text}\n" for i, text in enumerate(texts))
    assert documents(write("plain.tsv", f"id\ttext\n{lines}".encode())) == texts
    for wanted in (texts, [*texts, "two\nlines"]):
        with open("quoted.tsv", "w", newline="") as file:
            csv.writer(file, delimiter="\t").writerows([("id", "text"), *enumerate(wanted)])
        assert documents("quoted.tsv") == wanted


def test_zstandard_may_start_with_a_skippable_frame():
    write("a.jsonl.zst", b"\x50\x2a\x4d\x18\4\0\0\0size" + FORMATS["a.jsonl.zst"])
    assert documents("a.jsonl.zst") == DOCUMENTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("weights.npy", b"\x93NUMPY\1\0"),
        ("model.bin", bytes(64)),
        ("paper.pdf", b"%PDF-1.4\n%\xe2\xe3\n" + b"<< /Type /Page >>\n" * 9000 + b"\0\1\xff"),
    ],
    ids=["npy", "bin", "pdf"],
)
def test_a_binary_file_among_source_code_is_left_out_by_name(name, content, capsys):
    write(f"code/{name}", content)
    load(os.path.dirname(write("code/a.py", b"x = 1\n" * 200)))
    assert f"Left out, as not text: 'code/{name}'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.csv", b"Export of May\n" + CSV),
        ("b.json", b'[{"body": "b"}]'),
        ("b.json", b'{"data": [{"text": "b"}]}'),
        ("b.json", b'{"body": "b"}\n{"body": "c"}'),
    ],
)
def test_a_table_that_cannot_be_read_is_not_taken_for_metadata(name, content):
    write("set/a.csv", CSV)
    write(f"set/{name}", content)
    with pytest.raises(InputError, match=name):
        documents("set")


def test_a_word_too_long_for_the_bpe_is_cut_for_its_training_only():
    text = "".join(np.random.default_rng(0).choice(list("ACGT"), 5000))
    corpus = load(write("dna.txt", text.encode()))
    assert corpus.tokenizer.decode(tokens(corpus).tolist()) == text
    runs = load(write("run.txt", b"a" * 2**15), context=1).tokenizer.get_vocab()
    assert max(map(len, runs)) == 1024
