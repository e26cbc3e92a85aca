"""Files and folders as people save them, the cache, and `tercet data`."""

import csv
import gzip
import io
import json
import os
import subprocess
import sys
from collections import Counter

import datasets
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from tercet import cli
from tercet.config.errors import UsageError
from tercet.data import cache, files
from tercet.data.cache import Cache
from tercet.data.encoded import encode_examples
from tercet.data.layouts import Example
from tercet.data.messages import MAX_CHARACTERS
from tercet.data.sources import read_source
from tercet.data.template import Template
from tercet.data.tokens import Encoder

CELLS = [("Où?\u2028", "007", "2024-01-02"), ("", "null", "NA"), ('한, "b";\nc', " 1.50", "TRUE")]
ROWS = [dict(zip(("prompt", "chosen", "rejected"), cells, strict=True)) for cells in CELLS]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


def table(rows, delimiter=",", header=("prompt", "chosen", "rejected")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def windows(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


def by_name(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines [1].json", LINES.encode()),
        ("array.json", windows(json.dumps(ROWS, indent=2))),
        ("windows.jsonl", windows("\n\n" + LINES + "\n \n{}\n")),
        ("joined.jsonl", LINES.replace("\n", "\n\ufeff").encode("utf-8-sig")),
        ("names.jsonl", LINES.replace('"prompt"', '"Prompt "').encode()),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.csv", table(CELLS).encode()),
        (
            "EXCEL.CSV",
            windows("sep=;\n;;\n" + table([(), *CELLS, ("", "", "")], ";", ("Prompt ", "Chosen", "Rejected", ""))),
        ),
        ("a.tsv.gz", gzip.compress(table(CELLS, "\t").encode(), mtime=0)),
        ("joined.csv", windows(table(CELLS[:1])) + windows(table(CELLS[1:]))),
    ],
    ids=by_name,
)
def test_a_file_reads_the_same_however_it_was_saved(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert list(read_source(str(tmp_path / name)).train) == [Example(*cells) for cells in CELLS]


@given(st.lists(st.tuples(*[st.text('a ,;"\n\t[]é0', max_size=5)] * 3).filter(any)), st.sampled_from(",;\t"))
def test_any_text_survives_a_table_and_an_array(tmp_path_factory, rows, delimiter):
    folder, expected = tmp_path_factory.getbasetemp(), [dict(zip("abc", row, strict=True)) for row in rows]
    (folder / "any.csv").write_text(table(rows, delimiter, "abc"))
    (folder / "any.json").write_text(json.dumps(expected, indent=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "MAX_ROW", 120)  # so that rows straddle the window
        assert [row for _, row in files.read_file(folder / "any.json")] == expected
    assert [row for _, row in files.read_file(folder / "any.csv")] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": ', "line 3, column 11, is not valid JSON"),
        ("a.json", b'[{"prompt": "a"},\n{"prompt": "b"}', "line 2, column 16, is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": true}', "row 2 has True in `prompt`"),
        ("a.json", b'["a"]', "row 1 is not an object"),
        ("a.jsonl", b'{"messages": [{"role": "judge", "content": ""}]}', "row 1 has a message with the role 'judge'"),
        ("a.jsonl", b'{"messages": [{"from": "human"}]}', "without `content`"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "the type 'image'"),
        ("a.jsonl", b'{"prompt": "\\ud83d"}', "half of a character"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "\xe9"}', "line 2, is not UTF-8"),
        ("a.csv", "prompt\nhi".encode("utf-16"), "line 1, is not UTF-8"),
        ("a.csv", b"prompt,chosen\na,b\nYes, please,c", "row 3, has 3 cells"),
        ("a.csv", b"prompt,chosen,,\nq,Yes, please,", "row 2, has 4 cells, and the header has 2"),
        ("a.csv", b"My data\nprompt,chosen\na,b", "title above the header"),
        ("a.csv", b'prompt,chosen\n"a,b\nc,d', "row 2, has a stray or unclosed quote"),
        ("a.tsv", b'prompt\tchosen\nq\t"Hm\nHow tall?\t6\' 2"\n', "row 2, has a stray .* takes in whole rows"),
        ("a.csv", b"prompt,Prompt\na,b", "two columns named 'prompt'"),
        ("a.parquet", b"PAR1", "Check that it is whole"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "Check that it is whole"),
        ("a.xlsx", b"PK", "Save it as CSV"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.jsonl", b'{"prompt": "%s"}' % (b"a" * (MAX_CHARACTERS + 1)), "row 1 has .* over the limit"),
        ("a.txt", b"a" * (files.MAX_ROW + 1), "line 1, is over the limit"),
        ("a.json", b'[{"prompt": "%s"}]' % (b"a" * 3 * files.MAX_ROW), "row 1, is over the limit"),
    ],
    ids=by_name,
)
def test_a_bad_file_is_named_with_its_row(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read_source(str(tmp_path / name))


def answers(examples):
    return [example.chosen for example in examples]


def test_folders_and_data_sets_give_their_splits(tmp_path):
    for name in ("train-1.csv", "train/unit_test.csv", "latest.csv", "testset.csv", "eval.csv", ".hidden/train.csv"):
        (tmp_path / "plain" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "plain" / name).write_text(f"prompt,chosen\nq,{name}")
    source = read_source(str(tmp_path / "plain"))
    assert (answers(source.train), answers(source.test)) == (["train/unit_test.csv", "train-1.csv"], ["testset.csv"])
    assert "holds out 'testset.csv'; leaves out 'eval.csv', 'latest.csv'" in source.describe()

    (tmp_path / "tables").mkdir()
    (tmp_path / "tables" / "a.csv").write_text("prompt,chosen\nq,007\nq,1.50\nq,NA")
    (tmp_path / "tables" / "notes.txt").write_text("To do")
    assert answers(read_source(str(tmp_path / "tables")).train) == ["007", "1.50", "NA"]
    (tmp_path / "tables" / "README.md").write_text("---\nconfigs: [{config_name: default, data_files: a.csv}]\n---\n")
    assert answers(read_source(str(tmp_path / "tables")).train) == ["007", "1.50", "NA"]

    names = "train_gen", "train_prefs", "test_gen", "test_prefs"
    splits = {name: datasets.Dataset.from_list([{"prompt": "q", "chosen": name}]) for name in names}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for name, split in splits.items():
        split.to_parquet(tmp_path / "hub" / "main" / f"{name}-00000-of-00001.parquet")
    card = [{"config_name": "main", "data_files": [{"split": name, "path": f"main/{name}-*"} for name in names]}]
    (tmp_path / "hub" / "README.md").write_text(f"---\nconfigs: {json.dumps(card)}\n---\n")
    for name, kind in (
        ("saved", "prefs"),
        ("saved::train_gen", "gen"),
        ("hub/main", "prefs"),
        ("hub:main:train_gen", "gen"),
    ):
        source = read_source(f"{tmp_path}/{name}")
        assert answers([*source.train, *source.test]) == [f"train_{kind}", f"test_{kind}"]
    with pytest.raises(UsageError, match="no split trian, only train_gen"):
        read_source(f"{tmp_path}/saved::trian")


def test_workers_give_what_one_process_gives_and_late_keys_load(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CHUNK_ROWS", 7)
    rows = [{"prompt": f"q{n}", "chosen": "a " * n} for n in range(60)] + [
        {"prompt": "q", "chosen": "a", "system": "S"}
    ]
    path, template, results = tiny.write_rows(tmp_path / "a.jsonl", rows), Template(tiny.make_tokenizer(), "chat"), []
    for workers in (1, 3):
        store = Cache(str(tmp_path / str(workers)), workers)
        encoded = encode_examples(read_source(str(path), (), store).train, Encoder.demonstration, template, 40, store)
        results.append(([row[0].ids.tolist() for row in encoded.rows], encoded.counts))
    assert results[0] == results[1]
    assert template.decode(results[1][0][-1]).startswith("S\n\nHuman: q")
    assert (len(results[1][0]), results[1][1]["dropped (no answer)"]) == (60, 1)
    with pytest.raises(UsageError, match="row 62 has True"):
        read_source(str(tiny.write_rows(path, [*rows, {"prompt": True}])), (), store)
    assert not list(tmp_path.rglob("*.partial"))


def test_the_cache_is_keyed_by_content_tokenizer_and_settings(tmp_path):
    store, calls = Cache(str(tmp_path / "cache")), Counter()

    def demonstration(encoder, example):
        calls["rows"] += 1
        return encoder.demonstration(example)

    def is_made_anew(name="a.jsonl", answer="a", limit=99, added=(), system=None, chat_template=None):
        tokenizer, before = tiny.make_tokenizer(), calls.total()
        tokenizer.add_tokens(list(added))
        tokenizer.chat_template = chat_template
        source = read_source(str(tiny.write_rows(tmp_path / name, [{"prompt": "q", "chosen": answer}])), (), store)
        assert encode_examples(source.train, demonstration, Template(tokenizer, "chat", system), limit, store).rows
        return calls.total() > before

    assert [is_made_anew(), is_made_anew(), is_made_anew(name="moved.jsonl")] == [True, False, False]
    other = "{% for m in messages %}{{ m.content }}{% endfor %}"
    for change in ({"answer": "b"}, {"limit": 98}, {"added": ["qq"]}, {"system": "S"}, {"chat_template": other}):
        assert is_made_anew(**change), change


def test_tercet_data_shows_the_layout_the_losses_and_the_trained_tokens(tmp_path, capsys):
    rows = [("Hi\x1b[2J", "Hello\x9b", "1"), (), ("Why " * 300, "So", "2"), ("And?", "", "3")]
    (tmp_path / "a.csv").write_text(table(rows, header=("Frage", "Antwort", "id")))
    command = ["data", str(tmp_path / "a.csv"), "--data_columns", "prompt=Frage", "chosen=antwort"]
    cli.main([*command, "--model_name_or_path", str(tiny.save_model(tmp_path / "m")), "--prompt_format", "chat"])
    shown = capsys.readouterr().out
    assert "prompts (Frage, Antwort); other columns: id; 1 blank rows skipped" in shown
    assert "1 rows kept; 1 dropped (last question too long); 1 dropped (no answer)" in shown
    assert "50.0% over the limit of 128" in shown
    assert "step 2    cannot use it" in shown
    assert "Human: Hi\\x1b[2J\n\n  Assistant:⟦ Hello\\x9b<eos>⟧" in shown
    cli.main(command)
    assert "step 3    3 rows kept" in capsys.readouterr().out
    cli.main([*command, "--jsonl"])
    lines = capsys.readouterr().out
    assert [json.loads(line) for line in lines.splitlines()] == [
        {"prompt": row[0], "chosen": row[1], "rejected": None} for row in rows if row
    ]
    assert "\x9b" not in lines
    for flags, message in (([], "Its columns are Frage, Antwort, id"), (["--data_columns", "prompt=Q"], "names none")):
        with pytest.raises(SystemExit, match="2"):
            cli.main([*command[:2], *flags])
        assert message in capsys.readouterr().err


def test_rows_are_printed_as_utf8_in_any_locale(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "안녕"}))
    plain = os.environ | {"PYTHONIOENCODING": "ascii"}
    printed = subprocess.check_output([sys.executable, "-m", "tercet", "data", path, "--jsonl"], env=plain)
    assert json.loads(printed)["prompt"] == "안녕"
