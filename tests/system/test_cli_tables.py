"""Scoring a CSV file: its header, chosen columns, ids, empty cells, and the CSV that comes out."""

import csv
import io
import json

import numpy as np
import pytest

from harness import make_model, node, tensor
from test_cli import watch
from test_cli_files import echo, read, refusal, send

NAN = "NaN"


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    total = [node("ReduceSum", "x", "y", keepdims=0)], [tensor("x", ["n", 2])], [tensor("y", [])]
    return start_module_daemon(
        {
            "table": echo(("x", ["n", "m"])),
            "pair": echo(("speed", ["n", 1]), ("user_id", ["n"], "i8")),
            "=odd": make_model(
                [node("Neg", "x", "=1+1")], [tensor("x", ["n"])], [tensor("=1+1", ["n"])]
            ),
            "total": make_model(*total),
        }
    )


def score(daemon, model, content, *words):
    done = daemon.cli("infer", model, "-", *words, stdin=content.encode())
    assert done.stderr == ""
    return list(csv.reader(io.StringIO(done.stdout)))


DOUBTS = {
    "pandas's header of one column": ("0\n1.5\n2.5\n", "line 1 is read as data"),
    "pandas's header above integers": ("0,1,2,3\n4,5,6,7\n", "line 1 is read as data"),
    "the same below a title": ("Counts\n\n0,1\n4,5\n", "line 3 is read as data"),
    "id": ("id,a\n17,2\n", "line 1: column 'id' looks like an id"),
    "id at the end": ("Title\n\na,PassengerId\n2,17\n", "line 3: column 'PassengerId' looks"),
    "saved index": ("Unnamed: 0,a\n7,2\n", "column 'Unnamed: 0' looks"),
    "row numbers": ("".join(f"{i},7.5\n" for i in range(9)), "line 1: column '1' looks"),
    "words that end in id": ("acid,GRID,valid\n1,2,3\n", ""),
    "empty last column": ("a,b\n1,\n2,\n", "line 1 names a column that is empty"),
    "empty first column": ("a,b\n,1\n,2\n", "line 1 names a column that is empty"),
    "one row": ("0,1,2\n", ""),
}


@pytest.mark.parametrize("form", DOUBTS)
def test_a_doubtful_reading_gets_a_warning_that_names_its_line(daemon, form):
    content, warning = DOUBTS[form]
    printed = send(daemon, "table", content).stderr
    assert warning in printed
    assert printed.count("\n") == bool(warning)


def test_an_id_that_is_an_input_gets_no_warning(daemon):
    assert send(daemon, "pair", "user_id,speed\n7,1.5\n").stderr == ""


CHOICES = {
    "numbered header": ("0,1\n4,5\n", "--header yes", [[4, 5]]),
    "one numbered column": ("0\n1.5\n", "--header yes", [[1.5]]),
    "years": ("Sales\n2023,2024\n4,5\n", "--header yes --columns 2024", [[5]]),
    "plain header": ("a,b\n4,5\n", "--header yes", [[4, 5]]),
    "no header": ("0,1\n4,5.5\n", "--header no", [[0, 1], [4, 5.5]]),
    "another order": ("a,note,b\n1,hi,2\n3,,4\n", "--columns b,a", [[2, 1], [4, 3]]),
    "another case": ("AGE,b,B\n1,2,3\n", "--columns age,B", [[1, 3]]),
    "range": ("a,b,c,d\n1,2,3,4\n", "--columns d,a:c", [[4, 1, 2, 3]]),
    "colon in a name": ("a:b,a,b\n1,2,3\n", "--columns a:b", [[1]]),
    "positions": ("ann,1,2\nbob,3,4\n", "--columns 2:3", [[1, 2], [3, 4]]),
    "all but the id": ("a,id,b\n1,x7,2\n", "--id id", [[1, 2]]),
    "named index": ("id,0,1\n7,4,5\n", "--id id", [[4, 5]]),
    "unnamed index": (",id,a\n0,x,5\n", "--id id", [[5]]),
    "title": ("Run,a\n\nid;a;b\nx;1,5;2\n", "--id id --columns a,b", [[1.5, 2]]),
    "other delimiters in text": ("id,a\nx;y|z,1\n", "--id id", [[1]]),
    "savetxt": ("# a,b\n1,2\n# c,d\n3,4\n", "--columns a", [[1], [3]]),
    "typography": ("id,a\u00a0\nx,\u22125\u00a0\n", "--columns a", [[-5]]),
    "empty cells": ("a,b,c\n,2,\n1,NA,3\n", "--empty-as-nan", [[NAN, 2, NAN], [1, NAN, 3]]),
    "nulls in JSON": ("[[null, 2], [1, null]]", "--empty-as-nan", [[NAN, 2], [1, NAN]]),
    "empty rows": (",\n1,2\n\n,\n", "--empty-as-nan", [[NAN, NAN], [1, 2], [NAN, NAN]]),
    "empty columns": ("a,b,c\n,2,\n", "--empty-as-nan", [[NAN, 2, NAN]]),
    "empty in one column": ('a\n""\n1\n""\n', "--empty-as-nan", [[NAN], [1], [NAN]]),
    "short first row": ("ann,1,\nbob,3,4\n", "--id 1 --empty-as-nan", [[1, NAN], [3, 4]]),
}


@pytest.mark.parametrize("form", CHOICES)
def test_options_say_how_to_read_a_table(daemon, form):
    content, words, expected = CHOICES[form]
    done = send(daemon, "table", content, "-", *words.split())
    assert (json.loads(done.stdout)["outputs"]["x_out"]["data"], done.stderr) == (expected, "")


@pytest.mark.parametrize(
    ("content", "words", "message"),
    [
        ("age,b\n1,2\n", "--columns b,aeg", "line 1 names no column 'aeg'; the nearest is 'age'"),
        ("age,b\n1,2\n", "--id ag", "the nearest is 'age'"),
        ("a,a\n1,2\n", "--columns a", "line 1 names 2 columns 'a'"),
        ("1,2\n", "--columns a", "no header names a column 'a'"),
        ("1,2\n", "--columns 0", "line 1 has columns 1 to 2"),
        ("a,b\n1,2\n", "--columns b:a", "column 'b' comes after column 'a'"),
        ("id\nx\n", "--id id", "no column is left"),
        ("id,a\n", "--id id", "no rows of numbers"),
        ("0,1\n", "--header yes", "no rows of numbers"),
        ("a,b\nx,1,2\n", "--header yes", "line 1 has 2 names for 3 columns"),
        ("id,a\nSmith, J,1\n", "--id id", "line 2 ends at column 3, but line 1 at 2"),
        ("a,b\n1\n3,4\n", "--empty-as-nan --columns a,b", "line 2 ends at column 1"),
        ("a,b\n1,\n3,4\n", "", "line 2, column 2 is empty; write nan"),
        ("name,a\nann,1\n", "", "'ann' is not a number; infer's --id"),
        ("[[1, null]]", "", "found null; write NaN, or use infer's --empty-as-nan"),
        ("[[1, 2]]", "--columns 1", "choose from a CSV file"),
    ],
)
def test_a_choice_that_does_not_fit_is_refused(daemon, content, words, message):
    assert message in refusal(daemon, "table", content, "-", *words.split())


def test_a_flaw_at_the_start_of_json_lines_is_not_blamed_on_csv(daemon, tmp_path):
    (tmp_path / "rows.jsonl").write_text("// rows\n[1, 2]\n")
    assert "line 1: invalid token near '/'" in refusal(daemon, "table", "", tmp_path / "rows.jsonl")


def test_chosen_columns_go_to_the_inputs_of_their_names(daemon):
    content, words = "note,user_id,speed\nhi,7,1.5\n", ("-", "--columns", "speed,user_id")
    assert read(daemon, "pair", content, *words) == [[[1.5]], [7]]


def test_the_outputs_make_a_table(daemon, tmp_path):
    rows = score(daemon, "table", "0.1,nan\n-inf,1e-7\n", "--csv")
    assert rows == [["x_out_0", "x_out_1"], ["0.1", "nan"], ["-inf", "1e-07"]]
    assert score(daemon, "total", "1,2\n3,4\n", "--csv") == [["y"], ["10"]]

    content, path = f"n,user_id,speed\nb,{2**62 + 1},3\n", tmp_path / "scores.CSV"
    send(daemon, "pair", content, "-", "--id", "n", "-o", path)
    assert path.read_text() == f"n,speed_out,user_id_out\nb,3,{2**62 + 1}\n"
    message = refusal(daemon, "total", "n,a,b\nx,1,2\ny,3,4\n", "-", "--id", "n", "-o", path)
    assert "no row for each of the 2 ids" in message
    assert path.read_text().startswith("n,speed_out")


def table_of(ids):
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows([("id", "x"), *ids])
    return text.getvalue()


def test_ids_come_out_as_they_went_in_and_never_as_formulas(daemon):
    plain = ["007", "1e5", "-12.5", "9" * 30, 'a, "b"', "two\nlines", " é\u00a0\u2212 ", "", "#1"]
    formulas = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", " =1", '=A("a","b")']
    content = table_of([(text, 1) for text in plain + formulas])
    header, *rows = score(daemon, "=odd", content, "--id", "id")
    assert header == ["id", "'=1+1"]
    assert rows == [[text, "-1"] for text in plain + [f"'{text}" for text in formulas]]
    report = json.loads(send(daemon, "=odd", content, "-", "--id", "id,x", "--columns", "x").stdout)
    assert report["ids"] == {"id": plain + formulas, "x": ["1"] * len(rows)}


def test_an_id_that_starts_like_a_comment_keeps_its_row(daemon):
    content = b"id,a\n# a note\n#1,5\n# 1, 2, 3\n#2,6\n"
    done = daemon.cli("infer", "table", "-", "--id", "id", stdin=content)
    assert done.stdout == 'id,x_out\n"#1",5\n"#2",6\n'
    assert "read as rows, as on line 3;" in done.stderr


def test_a_terminal_gets_no_control_characters_from_ids(daemon, tmp_path):
    (tmp_path / "x.csv").write_text("id,x\na\x1b[2J,5\nb,5\n")
    assert b"a?[2J,5" in watch(daemon, "infer", "table", tmp_path / "x.csv", "--id=id", until=b",5")


def test_ids_stay_with_their_rows_across_pieces_and_calls(daemon):
    ids = [(f'{i}" pipe,\n\n\nsize {i}', i) for i in range(30_000)]
    _, *rows = score(daemon, "table", table_of(ids), "--id", "id")
    assert rows == [[text, str(i)] for text, i in ids]
    _, *rows = score(daemon, "table", "id,x\n" + '5" pipe,1\n' * 40_001, "--id", "id")
    assert rows == [['5" pipe', "1"]] * 40_001


def test_several_tables_must_have_the_same_ids(daemon, tmp_path):
    (tmp_path / "users.csv").write_text("n,user_id\na,1\nb,2\n")
    words = (tmp_path / "users.csv", "--id", "n")
    assert score(daemon, "pair", "n,speed\na,3\nb,4\n", *words)[2] == ["b", "4", "2"]
    assert "same ids in the same order" in refusal(
        daemon, "pair", "n,speed\nb,4\na,3\n", "-", *words
    )


def test_numpy_files_leave_the_ids_out_and_say_so(daemon, tmp_path):
    done = send(daemon, "table", "id,a\nx,5\n", "-", "--id", "id", "-o", tmp_path / "y.npy")
    assert (np.load(tmp_path / "y.npy").tolist(), "not saved" in done.stderr) == ([[5]], True)
