"""Tables, as people save them."""

import json
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from tokenizers import Tokenizer

import calispan
from tests import models, pretrained
from tests.helpers import entries, refused, warned

TEXTS = ["good, very good", 'a "bad" film', "the film; good"]
FRAME = pd.DataFrame({"id": [7, 8, 9], "text": TEXTS, "label": [1, 0, 1]})
CLEAN = FRAME.to_csv(index=False)
NUMBERS = np.float32([[1.5, -2, 0.25], [3, 4.125e-3, 5], [6, 7, 8]])


@pytest.fixture(autouse=True)
def tokenizer():
    Path("tokenizer.json").write_text(pretrained.TOKENIZER)


def opened(text, name="t.csv", model=None, **options):
    Path(name).write_bytes(text.encode())
    return calispan.open_dataset(name, model, **options)


def ids(dataset, position=0):
    return [dataset.read(i, position)[0].tolist() for i in dataset.samples]


def encoded(*texts):
    tokenizer = Tokenizer.from_file("tokenizer.json")
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return [tokenizer.encode(*x) for x in zip(*texts, strict=True)]


SAVED = {
    "clean.csv": CLEAN,
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed.csv": CLEAN.replace("\n", "\r\n", 2),
    "mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "quoted.tsv": FRAME.to_csv(index=False, sep="\t"),
    "raw.tsv": "id\ttext\tlabel\n" + "".join(f"1\t{x}\t0\n" for x in TEXTS),
    "tabs.csv": FRAME.to_csv(index=False, sep="\t"),
    "index.csv": FRAME.to_csv(),
    "capitals.CSV": CLEAN.replace("id,text,label", "ID, Text ,Label"),
    "title.csv": "Reviews, May 2024\n\n" + CLEAN,
    "sheet.csv": "Reviews,,\n,,\n" + CLEAN.replace("\n8", "\n,,\n  \n\n8") + ",,\n",
    "trailing.csv": CLEAN.replace("1\n", "1,\n").replace("0\n", "0,\n"),
    "titled.csv": "Reviews\n\n" + FRAME[["text"]].to_csv(index=False),
    "alone.csv": FRAME[["text"]].to_csv(index=False),
    "records.jsonl": "\n" + FRAME.to_json(orient="records", lines=True).replace("\n", "\r\n\n"),
}


@pytest.mark.parametrize("column", ["text", ()])
@pytest.mark.parametrize("name", [*SAVED, "t.parquet"])
def test_a_table_gives_the_same_however_it_is_saved(name, column):
    Path(name).write_bytes(SAVED[name].encode()) if name in SAVED else FRAME.to_parquet(name)
    dataset = calispan.open_dataset(name, tokenizer="tokenizer.json", column=column)
    assert ids(dataset) == [list(x.ids) for x in encoded(TEXTS)]


def test_a_quote_that_starts_a_cell_between_tabs_takes_no_rows_with_it():
    texts = ['"good film', "the film", 'bad"']
    table = "text\tlabel\n" + "".join(f"{x}\t0\n" for x in texts)
    found = opened(table, "t.tsv", tokenizer="tokenizer.json")
    assert ids(found) == [list(x.ids) for x in encoded(texts)]


def test_pairs_get_their_token_types():
    rows = [{"q": "good", "p": "the bad film"}, {"p": "a film", "q": "very bad"}]
    table = "\n".join(map(json.dumps, rows))
    found = opened(table, "t.jsonl", tokenizer="tokenizer.json", column=["q", "p"])
    wanted = encoded(*([row[key] for row in rows] for key in "qp"))
    assert ids(found) == [list(x.ids) for x in wanted]
    assert ids(found, 2) == [list(x.type_ids) for x in wanted] and ids(found, 2)[0][-1] == 1


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        (CLEAN, "txet", "no column 'txet' .* Choose from 'id', 'text', 'label'"),
        ("q,p\ngood,bad\n", (), "not clear .* Choose from 'q', 'p'"),
        ('id,text\n1,"a\nb"\n\n2,good,bad\n3,a\n', "text", "line 5 has 3 cells, but .* 2 columns"),
        ("id,text\n1,good\n2\n3,a\n", "text", "line 3 has 1 cell"),
        ('id,text\n1,good\n2,"bad\n3,a\n', "text", "line 3 has a quote"),
        ("id,text\n1,good\n2, \n", "text", "line 3: 'text' is empty. .*exclude"),
        ("text,Text\ngood,bad\n", "TEXT", "2 columns called"),
        ("id,text\n", "text", "no rows"),
        ("", (), "no rows"),
    ],
)
def test_a_fault_is_named_with_its_line(text, column, message):
    with refused(f"t.csv: .*{message}"):
        ids(opened(text, tokenizer="tokenizer.json", column=column))


def test_other_files_that_are_no_sound_table():
    with refused("t.jsonl: line 2 is not a JSON object"):
        opened('{"a": "good"}\n{"a": \n', "t.jsonl", tokenizer="tokenizer.json")
    with refused("t.jsonl: line 2: 'a' is empty"):
        ids(opened('{"a": "good"}\n{"a": NaN, "b": 1}', "t.jsonl", tokenizer="tokenizer.json"))
    with refused("t.parquet: not a Parquet file"):
        opened("PAR1", "t.parquet", tokenizer="tokenizer.json")
    Path("t.csv").write_text(CLEAN, "utf-16")
    with refused("t.csv: not UTF-8"):
        calispan.open_dataset("t.csv", tokenizer="tokenizer.json")


@pytest.fixture
def tabular():
    return models.onnx_model(Path("m.onnx"), [("Neg", ["x"], "y")], {"x": ("n", 3)})


@pytest.mark.parametrize(
    "saving", [{}, {"sep": ";", "decimal": ","}, {"header": False, "index": False}]
)
def test_numeric_columns_feed_a_model(tabular, saving):
    table = pd.DataFrame(NUMBERS, columns=list("abc")).to_csv(**saving)
    assert np.array_equal(ids(opened(table, model=tabular)), NUMBERS)


def test_columns_are_chosen_by_order_by_name_and_by_what_is_left(tabular):
    table = pd.DataFrame(NUMBERS, columns=list("abc")).assign(y=[0, 1, 0], note="x").to_csv()
    assert np.array_equal(ids(opened(table, model=tabular, label_column="y")), NUMBERS)
    assert np.array_equal(ids(opened(table, model=tabular, column=list("cba"))), NUMBERS[:, ::-1])
    with refused("4 numbers in a row, but m.onnx takes 3.*'a', 'b', 'c', 'y'"):
        opened(table, model=tabular)
    inputs = {"c": ("n", 1), "A": ("n",)}
    apart = models.onnx_model(Path("apart.onnx"), [("Add", ["c", "A"], "s")], inputs)
    found = opened(table, model=apart)
    assert [found.read(0, x).tolist() for x in (0, 1)] == [[[0.25]], [1.5]]
    lists = "".join(json.dumps({"v": x}) + "\n" for x in NUMBERS.tolist())
    assert np.array_equal(ids(opened(lists, "t.jsonl", tabular)), NUMBERS)


@pytest.mark.parametrize("cell", ["", "n/a", "nan", '"1,234"'])
def test_a_cell_that_is_no_number_is_named_or_skipped(tabular, cell):
    table = f"a,b,c\n1,2,3\n4,{cell},6\n7,8,9\n"
    with refused("line 3: 'b' is"):
        calispan.record(opened(table, model=tabular), tabular)
    with warned("skipping 1 bad sample"):
        assert len(calispan.record(opened(table, model=tabular, skip_bad=1), tabular)) == 2


def test_a_column_of_paths_starts_from_the_tables_folder():
    Path("set/p").mkdir(parents=True)
    for shade in (10, 20):
        Image.new("RGB", (2, 2), (shade,) * 3).save(f"set/p/{shade}.png")
    found = opened("label,file\ncat,p/20.png\ndog,p\\10.png\n", "set/t.csv")
    assert [found.read(i).max() for i in (0, 1)] == [20, 10]
    assert len(opened("p/10.png\np/20.png\n", "set/list.csv")) == 2
    with refused("line 3: there is no file 'p/30.png'"):
        opened("file\np/10.png\np/30.png\n", "set/t.csv")


def test_a_task_that_leaves_the_process_needs_no_table(tabular):
    dataset = opened(pd.DataFrame(NUMBERS, columns=list("abc")).to_csv(), model=tabular)
    assert entries(calispan.record(dataset, tabular)) == entries(calispan.record(NUMBERS, tabular))
    sent = pickle.dumps(dataset.chunk([1, 2]))
    dataset.source.rows.scratch.close()
    assert np.array_equal([x.tensors[0][0] for x in pickle.loads(sent).load()], NUMBERS[1:])


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_memory_does_not_grow_with_the_table(suffix):
    def peak(rows):
        line = '{"text": "a good film"}\n' if suffix == "jsonl" else "1,a good film\n"
        Path(f"t.{suffix}").write_text("id,text\n" * (suffix == "csv") + line * rows)
        tracemalloc.start()
        dataset = calispan.open_dataset(f"t.{suffix}", tokenizer="tokenizer.json")
        assert len(dataset) == rows and dataset.read(rows - 1).shape == (1, 5)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(1000) + 50_000 > peak(20_000)


def test_numbers_name_the_columns_of_a_table_with_no_header(tabular):
    found = opened("0.5,2,1,3\n0.7,3,0,4\n", model=tabular, column=["1", "2", "4"])
    assert np.allclose(ids(found), [[0.5, 2, 3], [0.7, 3, 4]])


def test_a_column_with_the_inputs_name_can_be_one_of_its_values(tabular):
    assert ids(opened("x,y,z\n1,2,3\n", model=tabular)) == [[1, 2, 3]]


def test_a_row_with_no_label_can_be_skipped(tabular):
    dataset = opened("a,b,c,y\n1,2,3,0\n4,5,6,\n", model=tabular, label_column="y", skip_bad=1)
    with warned("skipping 1 bad sample"):
        assert calispan.record(dataset, tabular).samples.tolist() == [0]
