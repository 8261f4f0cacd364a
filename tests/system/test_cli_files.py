"""gpud-cli reads files as people save them, or says where and why it cannot."""

import io
import json
import zipfile

import numpy as np
import pytest

from harness import make_model, node, tensor

TABLE = np.array([[1.5, -2, 3], [4, 0.25, 6000]])
CUBE = np.arange(24.0).reshape(2, 3, 4)
TYPES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "bool"]


def echo(*ports):
    """A model whose output NAME_out is its input NAME. A port is tensor()'s arguments."""
    return make_model(
        [node("Identity", name, f"{name}_out") for name, *_ in ports],
        [tensor(*port) for port in ports],
        [tensor(f"{name}_out", *rest) for name, *rest in ports],
    )


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    models = {code: echo(("x", ["n"], code)) for code in TYPES}
    shapes = {
        "table": ["n", "m"],
        "cube": ["n", 3, 4],
        "one": [1, 3],
        "vector": [3],
        "state": [2, "n", 3],
        "scalar": [],
    }
    models |= {name: echo(("x", shape)) for name, shape in shapes.items()}
    models["pair"] = echo(("speed", ["n", 1]), ("grade", ["n", 1], "i8"))
    return start_module_daemon(models)


def saved(save, *arrays, **named):
    stream = io.BytesIO()
    save(stream, *arrays, **named)
    return stream.getvalue()


def npy(array, version=None):
    return saved(lambda stream: np.lib.format.write_array(stream, np.asanyarray(array), version))


def zipped(name, content):
    def save(stream):
        with zipfile.ZipFile(stream, "w") as archive:
            archive.writestr(name, content)

    return saved(save)


def send(daemon, model, content, *words, check=True):
    raw = content.encode() if isinstance(content, str) else content
    return daemon.cli("infer", model, *(words or ["-"]), "--json", stdin=raw, check=check)


def read(daemon, model, content, *words):
    """What each input of the model received."""
    outputs = json.loads(send(daemon, model, content, *words).stdout)["outputs"]
    return [output["data"] for output in outputs.values()]


def refusal(daemon, model, content, *words):
    done = send(daemon, model, content, *words, check=False)
    assert done.returncode == 3, done.stdout
    return done.stderr


SAME_TABLE = {
    "plain": "1.5,-2,3\n4,0.25,6000\n",
    "no last newline": "1.5,-2,3\n4,0.25,6000",
    "header": "a,b,c\n1.5,-2,3\n4,0.25,6000\n",
    "title": "Run 3; final, 2024\n\na,b,c\n1.5,-2,3\n4,0.25,6000\n",
    "padded title": "Exported,2024,\n,,\n1.5,-2,3\n4,0.25,6000\n,,\n",
    "comments": "# 1 2 3\n1.5,-2,3\n# more\n4,0.25,6000\n",
    "mark and CRLF": "\ufeff1.5,-2,3\r\n4,0.25,6000\r\n",
    "CR": "1.5,-2,3\r4,0.25,6000\r",
    "UTF-16": "a\tb\tc\r\n1.5\t-2\t3\r\n4\t0.25\t6000\r\n".encode("utf-16"),
    "Latin-1 header": "µm,°C,é\n1.5,-2,3\n4,0.25,6000\n".encode("latin-1"),
    "semicolons": "sep=;\na;b;c\n1,5;-2;3\n4;0,25;6000\n",
    "tabs and commas": "1,5\t-2\t3\n4\t0,25\t6000\n",
    "spaces": "  1.5e+00  -2.0e+00  3\n  4   .25   6E3\n",
    "blank lines": "\n1.5,-2,3\n\n  \n4,0.25,6000\n\n",
    "padding": " 1.5 , \u22122 , +3,\n4,\u00a00.25,6000,\n",
    "margin": ",a,b,c\n,1.5,-2,3\n,4,0.25,6000\n",
    "quotes": '"a, ""b""","c\nd",e\n"1,5","-2","3"\n"4","0,25","6000"\n',
    "pandas": ",0,1,2\n0,1.5,-2,3\n1,4,0.25,6000\n",
    "R": '"","a","b","c"\n"first",1.5,-2,3\n"second",4,0.25,6000\n',
    "JSON": "[[1.5, -2, 3], [4, 0.25, 6e3]]",
    "JSON object": '\ufeff{"x":\r\n[[1.5, -2, 3], [4, 0.25, 6000]]}',
    "JSON Lines": "[1.5, -2, 3]\n\n[4, 0.25, 6000]\n",
    "JSON Lines of objects": '{"x": [1.5, -2, 3]}\n{"x": [4, 0.25, 6000]}\n',
    "JSON records": '[{"x": [1.5, -2, 3]}, {"x": [4, 0.25, 6000]}]',
    "npy": npy(TABLE),
    "npy 2.0": npy(TABLE, (2, 0)),
    "npy 3.0": npy(TABLE, (3, 0)),
    "big-endian": npy(TABLE.astype(">f4")),
    "npz": saved(np.savez, x=TABLE),
    "npz with no names": saved(np.savez, TABLE),
    "compressed npz": saved(np.savez_compressed, x=np.asfortranarray(TABLE)),
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_every_form_gives_the_same_table(daemon, form):
    assert read(daemon, "table", SAME_TABLE[form]) == [TABLE.tolist()]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("1,2\n,\n3,4\n,\n5,6\n", 2),
        ("a;b\n;\n\n1;2\n", 2),
        pytest.param("1,2\n" * 65_534 + ",\n,\n,\n3,4\n", 65_535, id="between pieces"),
        ("a,b\n1,2\n3,4\n,\n", 4),
        (",\n1,2\n", 1),
        ("Title,\n,\na,b\n1,2\n\n3,4\n\n", None),
    ],
)
def test_a_skipped_row_that_may_be_missing_values_is_pointed_out(daemon, content, line):
    warning = send(daemon, "table", content).stderr
    assert f"skipped, as on line {line};" in warning if line else not warning


BAD_FILES = {
    "empty": ("", "standard input: it is empty"),
    "only a header": ("a,b\n", "no rows of numbers"),
    "ragged": ("1,2\n\n3\n4,5\n", "line 3 ends at column 1, but line 1 at 2"),
    "gap at the start": ("a,b\n,2\n3,4\n", "line 2, column 1 is empty"),
    "gap in one column": ("a\n1\n\n2\n3\n", "blank line above line 4 may be a missing value"),
    "pandas's NaN first": ('""\n1\n2\n', "line 1 is an empty cell; write nan"),
    "pandas's NaN last": ('a\n1\n2\n""\n', "line 4 is an empty cell; write nan"),
    "word atop one column": ("a\nabout 1\n2\n", "line 2: 'about 1' may be a header or a bad"),
    "error atop one column": ("#REF!\n2\n", "line 1, column 1: '#REF!'"),
    "word": ("a,b\n1,2\n3,x\n", "line 3, column 2: 'x' is not a number"),
    "word in the first row": ("x,2\n3,4\n", "line 1, column 1: 'x' is not a number"),
    "missing first row": ("NA,NA\n3,4\n", "line 1, column 1: 'NA'"),
    "spreadsheet error": ("1,2\n#DIV/0!,4\n", "line 2, column 1: '#DIV/0!'"),
    "gap": ("1,2,3\n4,,6\n", "line 2, column 2 is empty"),
    "huge": ("1,1e999\n", "'1e999' is not a number"),
    "thousands": ("1,234\t5\n", "line 1: the comma in '1,234' may mark decimals or thousands"),
    "both marks": ("1.234;5\n6;7,5\n", "line 2: the comma in '7,5'"),
    "numbered columns": ("0,1\n0.5,1.5\n", "line 1 counts 0, 1, ... and may be a header"),
    "open quote": ('1,2\n"3,4\n', "line 2: a quote is never closed"),
    "binary": (b"\x1f\x8b\x08\0\0", "not .npy, .npz, or JSON or CSV"),
    "half a character": ("1,2\n".encode("utf-16") + b"3", "UTF-16 text is broken at byte 10"),
    "lone surrogate": (b"\xff\xfe1\0\0\xdc2\0", "UTF-16 text is broken at byte 4"),
    "only a mark": (b"\xff\xfe", "it is empty"),
    "broken JSON": ("[1, 2]\n[3,\n oops]", "line 3"),
    "NaN in a name": ('{"a \\" NaN": [NaN]}', "no input is named 'a \" NaN'"),
    "ragged JSON": ("[[1, 2], [3]]", "the array at [1] has 1 elements, but the first has 2"),
    "null": ("[[1, 2], [3, null]]", "expected a number at [1, 1], but found null"),
    "deep JSON": ("[" * 9 + "]" * 9, "nested over 8 deep"),
    "uneven records": ('{"x": 1}\n{"y": 2}', "record 2 does not have the same names"),
    "short npy": (npy(TABLE)[:-1], "float64 [2, 3] takes 48 bytes, but 47 follow"),
    "half a header": (npy(TABLE)[:40], "ends inside its .npy header"),
    "complex": (npy(TABLE.astype("c8")), "the array's type is 'c8'"),
    "pickle": (npy(np.array([None])), "the array's type is 'O'"),
    "records": (npy(np.zeros(2, "f4,f4")), "holds records"),
    "short npz": (saved(np.savez, x=TABLE)[:-30], "damaged or cut short"),
    "changed npz": (saved(np.savez, x=TABLE).replace(b"\xf8\x3f", b"\xf9\x3f"), "is damaged"),
    "spreadsheet": (zipped("xl/workbook.xml", "<a/>"), "save a spreadsheet as CSV"),
}


@pytest.mark.parametrize("form", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(daemon, form):
    content, message = BAD_FILES[form]
    assert message in refusal(daemon, "table", content)


@pytest.mark.parametrize(
    ("model", "content", "expected"),
    [
        pytest.param("cube", npy(np.asfortranarray(CUBE)), CUBE, id="column-major"),
        pytest.param("cube", npy(CUBE[0]), CUBE[:1], id="no batch axis"),
        pytest.param("cube", saved(np.savetxt, CUBE.reshape(2, 12)), CUBE, id="flattened rows"),
        pytest.param("cube", saved(np.savetxt, CUBE[0]), CUBE[:1], id="picture"),
        pytest.param("cube", saved(np.savetxt, CUBE[0].ravel()), CUBE[:1], id="one column"),
        pytest.param("state", npy(TABLE), TABLE[:, None], id="batch on axis 1"),
        pytest.param("one", "[1, 2, 3]", [[1, 2, 3]], id="batch of 1"),
        pytest.param("one", "1,2,3\n4,5,6", [[1, 2, 3], [4, 5, 6]], id="stacked rows"),
        pytest.param("vector", "1,2,3", [1, 2, 3], id="vector"),
        pytest.param("vector", "1,2,3\n4,5,6", [[1, 2, 3], [4, 5, 6]], id="stacked vectors"),
        pytest.param("vector", "Title\n\na\n1\n2\n3\n\n", [1, 2, 3], id="titled column"),
        pytest.param("vector", 'Title\n""\na\n1\n2\n3', [1, 2, 3], id="quoted spacer"),
        pytest.param("vector", "1\r\r\n2\r\r\n3\r\r\n", [1, 2, 3], id="double spacing"),
        pytest.param("scalar", "7", 7, id="scalar"),
        pytest.param("i8", f"{2**62 + 1}\n-1", [2**62 + 1, -1], id="large integer"),
        pytest.param("i4", "[2.0, 1e3]", [2, 1000], id="whole floats"),
        pytest.param("bool", "TRUE,false,1", [True, False, True], id="truth"),
        pytest.param("f4", "nan,-inf,0.1", ["NaN", "-Infinity", 0.1], id="not finite"),
        pytest.param("f4", '["NaN", "Infinity"]', ["NaN", "Infinity"], id="not finite in JSON"),
        pytest.param(
            "f4",
            json.dumps({"x": [np.nan, -np.inf, np.inf, "NaN"]}),
            ["NaN", "-Infinity", "Infinity", "NaN"],
            id="not finite, as Python writes JSON",
        ),
    ],
)
def test_shape_and_type_are_fitted_to_the_model(daemon, model, content, expected):
    assert read(daemon, model, content) == [np.asarray(expected, object).tolist()]


@pytest.mark.parametrize(
    ("model", "content", "message"),
    [
        ("i4", "[1, 2.5]", "expected int32, got float64, and element 1 is 2.5"),
        ("u1", "[256]", "element 0 is 256"),
        ("u8", "[-1]", "element 0 is -1"),
        ("i8", "1e17", "element 0 is 1e+17"),
        ("i8", "nan", "element 0 is nan"),
        ("bool", "[2]", "element 0 is 2"),
        ("f2", "[70000]", "element 0 is 70000"),
        ("f4", "[1e39]", "element 0 is 1e+39"),
    ],
)
def test_a_conversion_that_loses_a_value_is_refused(daemon, model, content, message):
    assert message in refusal(daemon, model, content)


@pytest.mark.parametrize("code", TYPES)
def test_every_type_survives_the_round_trip(daemon, code, tmp_path):
    dtype = np.dtype(code)
    limits = {"f": np.finfo, "i": np.iinfo, "u": np.iinfo}.get(dtype.kind)
    x = np.array([limits(dtype).min, limits(dtype).max, 0, 1] if limits else [True, False], dtype)
    assert np.array(read(daemon, code, npy(x))[0], dtype).tolist() == x.tolist()
    for path in (tmp_path / "out.npy", tmp_path / "out.npz"):
        send(daemon, code, npy(x.astype(dtype.newbyteorder())), "-", "-o", path)
    with np.load(tmp_path / "out.npz") as archive:
        for y in (np.load(tmp_path / "out.npy"), archive["x_out"]):
            np.testing.assert_array_equal(y, x, strict=True)


@pytest.mark.parametrize(
    ("name", "message"),
    [("y.tsv", "as .npz, .npy or .csv"), ("y.JSON", "--json"), ("y.npy", "one tensor, not 2")],
)
def test_an_output_name_that_misleads_is_refused_before_any_work(daemon, tmp_path, name, message):
    before = daemon.model_report("pair")["requests"]
    assert message in refusal(daemon, "pair", "speed,grade\n1,2", "-", "-o", tmp_path / name)
    assert (daemon.model_report("pair")["requests"], list(tmp_path.iterdir())) == (before, [])


def test_tensors_find_their_inputs(daemon, tmp_path):
    speed, both = tmp_path / "speed=high.csv", tmp_path / "both.npz"
    speed.write_text("1.5\n2.5\n")
    np.savez(both, grade=[3, 4], speed=[1.5, 2.5], labels=[0, 1])
    expected = [[[1.5], [2.5]], [[3], [4]]]
    assert read(daemon, "pair", "[3, 4]", speed, "-") == expected
    assert read(daemon, "pair", "[3, 4]", "grade=-", speed) == expected
    assert read(daemon, "pair", "", f"grade={both}", f"speed={speed}") == expected
    assert read(daemon, "pair", "grade,speed\n3,1.5\n4,2.5\n") == expected

    names = "the model takes 'speed', 'grade'"
    assert f"no input is named 'labels'; {names}" in refusal(daemon, "pair", "", both)
    assert "(did you mean 'grade'?)" in refusal(daemon, "pair", "1", "grad=-")
    assert f"input 'grade' is missing; {names}" in refusal(daemon, "pair", "", speed)
    assert "since its column 'Grade' names no input" in refusal(daemon, "pair", "speed,Grade\n1,2")
    assert "3 tensors were given" in refusal(daemon, "pair", "[3, 4]", speed, "-", speed)
    assert "given twice" in refusal(daemon, "pair", "1", "speed=-", f"speed={speed}")
