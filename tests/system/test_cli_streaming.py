"""gpud-cli takes large files a part at a time, and gets what one call would have."""

import json
import subprocess
import sys

import numpy as np
import pytest

from harness import find_program, make_model, node, tensor

# Enough for several pieces of text, and for more than one call. Only the last row has a fraction.
X = np.arange(1.0, 90_001).reshape(-1, 3)
X[-1, -1] = 0.5
ROWS = [",".join(f"{value:g}" for value in row) for row in X]

# Characters of two UTF-16 units, at even and at odd places, so that a block ends inside one.
SMILES = "\ufeff" + "".join(f"{start}{chr(0x1F600) * 20_000}\n" for start in ("#", "##"))


def model(operator, shape, **attributes):
    return make_model(
        [node(operator, "x", "y", **attributes)], [tensor("x", shape)], [tensor("y", shape)]
    )


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    shapes = {"neg": ["n", "m"], "stacked": [1, 3], "long": ["n", X.size], "tall": ["n", *X.shape]}
    shapes |= {"one-long": [1, X.size], "one-tall": [1, *X.shape]}
    models = {name: model("Neg", shape) for name, shape in shapes.items()}
    return start_module_daemon(models | {"mixing": model("Hardmax", ["n", 3], axis=0)})


def infer(daemon, name, path, **options):
    """The output, and the number of calls that it took."""
    before, saved = daemon.model_report(name)["requests"], daemon.folder / "y.npz"
    daemon.cli("infer", name, path, "-o", saved, **options)
    return np.load(saved)["y"], daemon.model_report(name)["requests"] - before


def lines(pattern, end="\n", head="", tail=""):
    text = head + end.join(pattern.replace("ROW", row) for row in ROWS) + tail
    return lambda file: file.write(text.encode())


SAVERS = {
    "plain": lines("ROW"),
    "titled, with a mark and CRLF": lines(
        "ROW", "\r\n", "\ufeffRun 7\r\n\r\na,b,c\r\n", "\r\n\r\n"
    ),
    "under a piece of comments": lines("ROW", head="# a comment\n" * 30_000),
    "CR": lines("ROW", "\r"),
    "labelled": lines("row,ROW", head=",a,b,c\n"),
    "decimal comma": lambda f: f.write(
        "\n".join(ROWS).replace(",", ";").replace(".", ",").encode()
    ),
    "UTF-16": lambda file: file.write("\n".join(ROWS).encode("utf-16")),
    "UTF-16, big-endian": lambda file: file.write((SMILES + "\n".join(ROWS)).encode("utf-16-be")),
    "JSON": lines("[ROW]", ",\n", "[", "]"),
    "JSON Lines": lines("[ROW]"),
    "records": lines('{"x": [ROW]}'),
    "array of records": lines('{"x": [ROW]}', ",", "[", "]\n"),
    "object": lines("[ROW]", ",", '{"x": [', "]}"),
    "npy": lambda file: np.save(file, X),
    "npy by columns, big-endian": lambda file: np.save(file, np.asfortranarray(X, ">f4")),
    "npz": lambda file: np.savez_compressed(file, x=X),
}


@pytest.mark.parametrize("form", SAVERS)
def test_every_format_gives_the_same_rows(daemon, tmp_path, form):
    with (tmp_path / "x").open("wb") as file:
        SAVERS[form](file)
    y, calls = infer(daemon, "neg", tmp_path / "x")
    np.testing.assert_array_equal(y, -X)
    assert calls > 1


def test_only_independent_rows_are_split(daemon):
    text = "\n".join(ROWS).encode()
    y, calls = infer(daemon, "mixing", "-", stdin=text)
    assert (y.sum(), calls) == (3, 1)
    y, calls = infer(daemon, "stacked", "-", stdin=text)
    np.testing.assert_array_equal(y, -X)
    assert calls > 1
    printed = json.loads(daemon.cli("infer", "neg", "-", "--json", stdin=text).stdout)
    np.testing.assert_array_equal(printed["outputs"]["y"]["data"], -X)


@pytest.mark.parametrize("batch", ["", "one-"])
@pytest.mark.parametrize(("name", "x"), [("long", X.ravel()), ("tall", X)])
@pytest.mark.parametrize("save", [np.save, np.savetxt])
def test_one_large_example_with_no_batch_axis_stays_whole(daemon, tmp_path, batch, name, x, save):
    with (tmp_path / "x").open("wb") as file:
        save(file, x)
    y, calls = infer(daemon, batch + name, tmp_path / "x")
    np.testing.assert_array_equal(y, -x[None])
    assert calls == 1


def test_a_wrong_shape_is_told_as_the_file_has_it(daemon):
    done = daemon.cli("infer", "stacked", "-", stdin=b"1,2\n" * 5000, check=False)
    assert "expected float32 [1, 3], got float32 [5000, 2]" in done.stderr


def test_rows_that_are_longer_than_a_piece_stay_whole(daemon):
    x = np.arange(180_000).reshape(3, -1)
    rows = [",".join(map(str, row)) for row in x]
    for text in ("\n".join(rows), "\n".join(f"[{row}]" for row in rows), json.dumps(x.tolist())):
        np.testing.assert_array_equal(infer(daemon, "neg", "-", stdin=text.encode())[0], -x)


@pytest.mark.parametrize(
    ("pattern", "last", "message"),
    [
        ("{}", "1,2", "line 30001 ends at column 2, but line 1 at 3"),
        ("{}", "a,b,c", "line 30001, column 1: 'a' is not a number"),
        (",{}", "0,1,2,3", "line 30001 starts at column 1, but line 1 at 2"),
        ("{}", '1,2,"3,5"', "line 30001: the comma in '3,5'"),
        ("{}", "1,2,1e39", "after the first 1024 rows: standard input: input 'x'"),
        ("[{}]", "[1,2,]", "line 30001: "),
        ("[{}]", "[1,2]", "has 2 elements"),
    ],
)
def test_a_late_mistake_is_placed_and_nothing_is_saved(daemon, tmp_path, pattern, last, message):
    text = "\n".join([*map(pattern.format, ROWS), last]).encode()
    done = daemon.cli("infer", "neg", "-", "-o", tmp_path / "y.npy", stdin=text, check=False)
    assert (done.returncode, (tmp_path / "y.npy").exists()) == (3, False)
    assert message in done.stderr


# A child's peak starts at its parent's size, so a small Python stands between.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_million_rows_take_no_more_memory_than_a_third_of_them(
    daemon, tmp_path, monkeypatch, encoding
):
    monkeypatch.setenv("ASAN_OPTIONS", "quarantine_size_mb=0")
    peaks_kib = []
    for rows in (333_333, 1_000_000):
        (tmp_path / "x.csv").write_text("1,2,3,4\n" * (rows - 1) + "5,6,7,8.5\n", encoding)
        command = [find_program("gpud-cli"), "--server", daemon.socket, "infer", "neg"]
        command += [tmp_path / "x.csv", "-o", tmp_path / "y.npz"]
        peaks_kib.append(int(subprocess.check_output([sys.executable, "-c", PEAK, *command])))
    y = np.load(tmp_path / "y.npz")["y"]
    assert (len(y), y[:-1].mean(0, float).tolist(), y[-1, -1]) == (rows, [-1, -2, -3, -4], -8.5)
    assert peaks_kib[1] - peaks_kib[0] < 8 * 1024
