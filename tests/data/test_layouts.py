import csv
import gzip
import io
import json
import random
import sys

import pyarrow
import pytest
from pyarrow import parquet

from recall import RecallError
from recall.data.layouts import read_rows
from recall.data.prompts import read_prompts

USER, REPLY = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}


def rows(tmp_path, name, content, **options):
    if not isinstance(content, str | bytes):
        content = "\n".join(map(json.dumps, content))
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(tmp_path / name, **options))


@pytest.mark.parametrize(
    ("row", "prompt", "answers"),
    [
        ({"prompt": "Why?", "completion": "So."}, "Why?", ["So."]),
        ({"Question": "Why?", "Answer": ["So.", 7, "So."]}, "Why?", ["So.", "7"]),
        ({"instruction": "Add.", "input": "1 2", "output": "3", "text": "### all"}, "Add.\n\n1 2", ["3"]),
        ({"instruction": "Add.", "input": "", "output": "0"}, "Add.", ["0"]),
        ({"instruction": "Who?", "context": "Ann ran.", "response": "Ann"}, "Ann ran.\n\nWho?", ["Ann"]),
        ({"question": "Who?", "answers": {"text": ["A", "B"], "answer_start": [0, 1]}}, "Who?", ["A", "B"]),
        ({"question": "Who?", "answer": {"value": "A", "aliases": ["a", "A"]}}, "Who?", ["A", "a"]),
        ({"input": "1 > 2", "target": False}, "1 > 2", ["false"]),
        ({"prompt": "1 - 1", "answer": 0}, "1 - 1", ["0"]),
        ({"prompt": "Why?", "source": "web"}, "Why?", []),
        ({"prompt": "Why?", "answer": float("nan")}, "Why?", []),
    ],
)
def test_layouts_of_plain_text(tmp_path, row, prompt, answers):
    assert [found[1:4] for found in rows(tmp_path, "a.jsonl", [row])] == [(prompt, [], answers)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, REPLY]},
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So.", "markdown": {}}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Why?"}]}, REPLY]},
        {"prompt": [USER], "completion": [REPLY]},
        {"input": [USER], "ideal": "So."},
        {"prompt": "a copy, as in UltraChat", "messages": [USER, REPLY]},
        {"messages": json.dumps([USER, REPLY])},
        {"messages": f"[{USER}\n {REPLY}]"},
    ],
)
def test_layouts_of_chats(tmp_path, row):
    assert [found[1:4] for found in rows(tmp_path, "a.jsonl", [row])] == [("Why?", [USER], ["So."])]
    assert read_prompts(tmp_path / "a.jsonl") == [[USER]]


def test_only_the_last_turn_is_the_answer_and_text_can_be_asked_as_a_chat(tmp_path):
    system = {"role": "system", "content": "Be brief."}
    given = [{"messages": [USER, REPLY, USER], "system": "Be brief."}, {"system": "Be brief.", "prompt": "Why?"}]
    chat, text = rows(tmp_path, "a.jsonl", given, as_chat=True)
    assert (chat.messages, chat.answers, text.messages) == ([system, USER, REPLY, USER], [], [system, USER])


@pytest.mark.parametrize("seed", range(8))
def test_every_file_type_gives_the_same_rows(tmp_path, seed):
    rng = random.Random(seed)

    def text():
        return "x" + "".join(rng.choices(" ,;\t|\"'\n\u2028é[{\\", k=rng.randint(0, 12)))

    table = [{"question": text(), "answer": text()} for _ in range(6)]
    lines = "\r\n".join(map(json.dumps, table))
    files = {
        "a.jsonl": "\ufeff" + lines,
        "a.JSONL.gz": gzip.compress(lines.encode()),
        "a.txt": lines,
        "lines.json": lines,
        "array.json": json.dumps(table, indent=rng.choice((None, 2))),
        "inside.json": json.dumps({"version": 1, "data": table}, indent=rng.choice((None, 2))),
    }
    for name, separator in (("a.csv", rng.choice(",;")), ("a.tsv", "\t")):
        csv.writer(file := io.StringIO(), delimiter=separator).writerows([table[0], *(x.values() for x in table)])
        files[name] = rng.choice(("", "Question\r\n\r\n", "sep=;\r\n")) + file.getvalue()
    parquet.write_table(pyarrow.Table.from_pylist(table), packed := io.BytesIO())
    for name, content in (files | {"a.parquet": packed.getvalue()}).items():
        assert [{"question": x.prompt, "answer": x.answers[0]} for x in rows(tmp_path, name, content)] == table, name


@pytest.mark.parametrize("cell", ['["a b", "c"]', "['a b', 'c']", "['a b' 'c']"])
def test_a_cell_may_list_the_right_answers(tmp_path, cell):
    assert rows(tmp_path, "a.tsv", f"prompt\tanswers\nq\t{cell}")[0].answers == ["a b", "c"]
    assert rows(tmp_path, "a.tsv", f"prompt\tanswer\nq\t{cell}")[0].answers == [cell]


def test_a_whole_number_as_pandas_writes_it(tmp_path):
    parquet.write_table(pyarrow.table({"prompt": ["q", "r"], "answer": [691244.0, float("nan")]}), file := io.BytesIO())
    for name, content in {
        "a.csv": ",prompt,answer\n0,q,691244.0\n1,r,\n",
        "a.jsonl": [{"prompt": "q", "answer": 691244.0}, {"prompt": "r", "answer": None}],
        "a.parquet": file.getvalue(),
    }.items():
        assert [row.answers for row in rows(tmp_path, name, content)] == [["691244", "691244.0"], []]
    assert [row.answers for row in rows(tmp_path, "a.csv", "prompt,answer\nq,3.0\nr,2.50")] == [["3.0", "3"], ["2.50"]]


def test_the_cells_of_a_tsv_are_unchanged(tmp_path):
    prompts = ["Dear Sir,", "a; b", '"Hello," she said']
    for some in (prompts[:2], prompts):
        assert [row.prompt for row in rows(tmp_path, "a.tsv", "\n".join(["prompt", *some]))] == some


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", [{"prompt": "q"}, {"answer": "a"}], "a.jsonl, line 2: no 'prompt' field.*the row has answer"),
        ("a.json", '[{"prompt": "q"}, {"prompt": " "}]', "a.json, row 2: the prompt is empty"),
        ("a.json", '[{"prompt": "q"},', "a.json is neither one JSON array"),
        ("a.csv", 'prompt,anwser\n"q\nq",a', "a.csv, line 2: no 'answer' field; if 'anwser' holds"),
        ("a.csv", "prompt,answer\nq,a\n1 row in all", "line 3: no 'answer' field"),
        ("a.csv", "prompt,label\nq,a", "if 'label' holds the answer"),
        ("a.csv", "title,answer\nq,a", "a.csv has no header with the column prompt"),
        ("a.csv", "prompt\nDear Sir,", "line 2: more cells than columns"),
        ("a.csv", "prompt,answers\nq,[open(", "line 2: .* is not a list that can be read"),
        ("a.jsonl", [{"prompt": "q", "answer": {"a": 1}}], "line 1: 'answer' must be text"),
        ("a.jsonl", [{"prompt": "\ud800"}], "line 1: .* not a Unicode character"),
        ("a.jsonl", [{"messages": [REPLY]}], "line 1: the prompt is empty"),
        ("a.jsonl", [{"messages": ["q"]}], "line 1: 'messages' must be a list of messages"),
        ("a.jsonl", [{"messages": [{"content": "q"}]}], 'line 1: message 1 must be a mapping with a "role"'),
        ("a.jsonl", [{"messages": [USER, {"role": "assistant", "tool_calls": [{}]}]}], "line 1: .* calls a tool"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "q"}', mtime=0)[:-9], "cannot read .*a.jsonl.gz"),
        ("a.parquet", b"prompt", "cannot read .*a.parquet as Parquet"),
    ],
)
def test_a_refusal_names_the_file_and_the_row(tmp_path, name, content, message):
    with pytest.raises(RecallError, match=message):
        rows(tmp_path, name, content)


def test_parquet_says_which_package_it_needs(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(RecallError, match="pip install pyarrow"):
        rows(tmp_path, "a.parquet", b"")
