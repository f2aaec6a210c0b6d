import gzip
import json
import lzma
from pathlib import Path

import numpy as np
import pytest

from hilbert_head.cli.files import InputError, read_text
from hilbert_head.cli.train import data
from hilbert_head.cli.train.config import Config

TEXT = "".join(f"Line {i}: naïve café, Привет, 你好, مرحبا 🙂\n" for i in range(200))
IDS = np.arange(2000) * 7 % 300


def load(*paths, **options):
    return data.load(
        Config(data=tuple(map(str, paths)), **{"vocab_size": 300, "context": 8} | options)
    )


def tokens(corpus):
    return np.concatenate(
        [np.asarray(part.tokens) for part in corpus.train.parts + corpus.validation.parts]
    )


def with_header(ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return header.tobytes() + ids.astype(dtype).tobytes()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)
    return name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", TEXT.encode()),
        ("bom.txt", TEXT.encode("utf-8-sig")),
        ("crlf.txt", TEXT.replace("\n", "\r\n").encode()),
        ("wide.txt", TEXT.encode("utf-16")),
        ("unmarked.txt", TEXT.encode("utf-16-le")),
        ("widest.txt", TEXT.encode("utf-32-be")),
        ("packed.txt.xz", lzma.compress(TEXT.encode("utf-16"))),
        ("packed.txt.gz", gzip.compress(TEXT.encode())),
        ("lines.jsonl", (json.dumps({"text": TEXT}) + "\r\n\r\n").encode("utf-8-sig")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_reads_the_same_however_it_was_saved(name, content):
    write("corpus/empty.txt", b"")
    write("corpus/photo.jpg", b"\xff\xd8\xff\xe0\0\x10JFIF\0\1")
    write("corpus/film.mp4", b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom")
    write("corpus/.hidden", b"secret")
    write(f"corpus/{name}", content)
    corpus = load("corpus")
    assert corpus.tokenizer.decode(tokens(corpus).tolist()) == TEXT


def test_tokens_are_cached_by_content(capsys):
    first = load(write("a.txt", TEXT.encode())).fingerprint()
    assert "Tokenising" in capsys.readouterr().err
    assert load("a.txt").fingerprint() == first
    assert "Tokenising" not in capsys.readouterr().err
    (cached,) = Path("cache").rglob("train.bin")
    cached.write_bytes(cached.read_bytes()[::-1])
    assert load("a.txt").fingerprint() == first
    assert load(write("a.txt", TEXT.upper().encode())).fingerprint() != first


def test_a_named_tokenizer():
    load(write("a.txt", TEXT.encode()), vocab_size=280).tokenizer.save("saved.json")
    assert load("a.txt", tokenizer="saved.json").vocab_size == 280


def test_validation_is_held_out_by_file():
    for i in range(40):
        write(f"corpus/{i:02}.txt", f"file {i:02} ".encode() * 20)
    corpus = load("corpus")
    train, held = (
        set(corpus.tokenizer.decode(np.asarray(w.parts[0].tokens).tolist()).split())
        for w in corpus[:2]
    )
    assert held == {"file", "19", "39"}
    assert train & held == {"file"}


def test_the_default_data_is_the_standard_library():
    files = data.standard_library()
    assert Path(json.__file__) in files
    assert not any("site-packages" in path.parts for path in files)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (with_header(IDS), {}),
        (with_header(IDS, 20240801, 7, "<u4"), {}),
        (IDS.astype("<u2").tobytes(), {}),
        (IDS.astype("<u4").tobytes(), {"token_dtype": "uint32"}),
        (IDS.astype("<u4").tobytes(), {"vocab_size": 70_000}),
        (IDS.astype("<i8").tobytes(), {"token_dtype": "int64"}),
    ],
    ids=["uint16", "uint32", "bare", "bare uint32", "large vocabulary", "int64"],
)
@pytest.mark.parametrize("name", ["a.bin", "a.npy", "a.ds"])
def test_shards(content, options, name):
    corpus = load(write(name, content), **options)
    np.testing.assert_array_equal(tokens(corpus), IDS)


def test_text_is_read_as_byte_tokens_when_the_dtype_says_so():
    corpus = load(write("a.bin", TEXT.encode()), token_dtype="uint8", vocab_size=256)
    assert tokens(corpus).tobytes() == TEXT.encode()


def test_a_folder_of_shards_with_one_named_for_validation():
    write("shards/web_train_1.bin", with_header(IDS[:900]))
    write("shards/web_train_2.bin", b"")
    np.save("shards/web_val_0.npy", IDS[900:])
    corpus = load("shards")
    np.testing.assert_array_equal(np.asarray(corpus.validation.parts[0].tokens), IDS[900:])
    np.testing.assert_array_equal(tokens(corpus), IDS)


def test_an_epoch_repeats_nothing_and_follows_the_seed():
    parts = [data.Shard("a", np.arange(0, 101)), data.Shard("b", np.arange(200, 231))]
    first, again, other = (data.Windows(parts, 10, 300, s).read(range(13)) for s in (0, 0, 1))
    assert sorted(first[:, 1:].ravel()) == [*range(1, 101), *range(201, 231)]
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", with_header(IDS)[:-10], "truncated"),
        ("a.bin", with_header(IDS)[:100], "truncated"),
        ("a.bin", with_header(IDS, version=2), "version 2"),
        ("a.bin", IDS.astype("<u2").tobytes()[:-1], "truncated"),
        ("a.bin", IDS.astype("<u4").tobytes(), "--token-dtype"),
        ("a.bin", with_header(np.r_[IDS, 4096]), "token id 4096"),
        ("a.npy", b"\x93NUMPY\x01", "truncated"),
        ("a.txt", b"", "is empty"),
        ("a.txt", "ok\ncafé".encode("latin-1"), "line 2"),
        ("a.parquet", b"PAR1\0\0\0\x15", "as parquet"),
        ("a.dat", IDS.astype("<u2").tobytes(), "not text"),
        ("a.bin", IDS.astype("<i8").tobytes(), "wider"),
        ("a.ds", (IDS * 400).astype("<u4").tobytes(), "wider"),
        ("a.bin", TEXT.encode()[:4000], "one byte a token"),
        ("a.bin", with_header(IDS, magic=20250101), "unknown format"),
        ("a.bin", np.array([1, 12, 2012, *IDS[:500]], "<u4").tobytes(), "unknown format"),
        ("a.bin", np.int64(2000).tobytes() + IDS.astype("<u2").tobytes(), "unknown format"),
        ("a.txt", "é\n".encode() * 40 + b"\x92", "line 41"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:-20], "Cannot read"),
        ("a.jsonl", b"[" * 200_000, "line 1"),
        ("a.json", b"[" * 200_000, "nested past"),
        ("a.json", b'[{"text": "a"}, {"te', "as json"),
        ("a.json", b'[{"text": "a"}', "record 2 is damaged"),
        ("a.json", b'{"text": ["a", "b"]}', "--text-column"),
        ("a.csv", b"id,body\n1,a", "['id', 'body']"),
        ("a.csv", b"id,text\n1,a, b", "line 2 has 3 fields"),
        ("a.csv", b'id,text\n1,"a\n2,b', "as csv"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', 'line 2, has no "text"'),
        ("a.jsonl", b'{"text": "a', "line 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_refused_by_name(refusal, name, content, message):
    line = refusal("train", "--data", write(name, content), "--out", "run")
    assert name in line
    assert message in line
    assert not Path("run").exists()


def test_missing_empty_short_or_mixed_data(refusal):
    Path("folder").mkdir()
    assert "does not exist" in refusal("train", "--data", "nowhere")
    assert "is empty" in refusal("compare", "--data", "folder")
    assert "shorter than one sequence" in refusal("train", "--data", write("a.txt", b"Hello"))
    assert "mixes" in refusal("train", "--data", "a.txt", write("a.bin", with_header(IDS)))


def test_a_stray_zero_byte_does_not_make_a_short_file_utf16(tmp_path):
    (tmp_path / "short.txt").write_bytes(b"One line of text\0\n")
    with pytest.raises(InputError, match="is not text"):
        read_text(tmp_path / "short.txt", 1)
