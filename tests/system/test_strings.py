"""Strings as categories and class labels, through each way in."""

import json
import urllib.request

import numpy as np
import pytest
from onnx import TensorProto, helper

from binding import gpud
from harness import GpudError, make_model, node, reference, tensor
from onnx_strings import code
from triton_repository import write_model

CITIES = ["Oslo", "São Paulo", '#1, "the" city']
LABELS = ["low", "=high, très"]
ML = {"domain": "ai.onnx.ml"}


def strings(name, shape):
    return helper.make_tensor_value_info(name, TensorProto.STRING, shape)


def classifier(labels):
    """The second label wins above an age of 10, 20 or 30, depending on the city."""
    weights = [0.0] * 4 + [-10.0, -20.0, -30.0, 1.0]
    nodes = [
        node("OneHotEncoder", "city", "hot", cats_strings=CITIES, **ML),
        node("Flatten", "hot", "flat"),
        node("Concat", "flat age", "x", axis=1),
        node(
            "LinearClassifier",
            "x",
            "label scores",
            coefficients=weights,
            intercepts=[0.0, 0.0],
            classlabels_strings=labels,
            **ML,
        ),
    ]
    inputs = [strings("city", ["N", 1]), tensor("age", ["N", 1])]
    return make_model(nodes, inputs, [strings("label", ["N"])])


CALL = {
    "city": np.array([*CITIES, "elsewhere"], object)[:, None],
    "age": np.array([[15.5], [15], [25], [1]], np.float32),
}
EXPECTED = reference(classifier(LABELS))(CALL)["label"].tolist()


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    assert [LABELS.index(label) for label in EXPECTED] == [1, 0, 0, 1]
    return start_module_daemon({"net": classifier(LABELS)}, device=device, http=True, grpc=True)


def test_c_sends_and_gets_codes(daemon):
    cities = [[code(city)] for city in CALL["city"].flat]
    labels = daemon.model("net").infer(CALL | {"city": cities})["label"]
    assert labels.tolist() == [code(label) for label in EXPECTED]


def test_python_sends_and_gets_str_even_from_a_newer_version(daemon):
    daemon.client.load("changing", classifier(LABELS))
    with gpud.connect(str(daemon.socket)) as client:
        model = client.model("changing")
        assert [port.dtype for port in model.inputs] == ["string", "float32"]
        assert model(**CALL).tolist() == EXPECTED
        daemon.client.load("changing", classifier(["no", "yes"]))
        assert model.infer(CALL)["label"].tolist() == ["yes", "no", "no", "yes"]
        with pytest.raises(gpud.InvalidError, match="expected strings"):
            model(CALL["age"], CALL["age"])


def test_a_model_may_have_more_labels_than_a_message_holds(daemon):
    labels = [f"the label of class {i}" for i in range(20_000)]
    names = node("LabelEncoder", "x", "y", keys_int64s=range(20_000), values_strings=labels, **ML)
    index = helper.make_tensor_value_info("x", TensorProto.INT64, ["N"])
    daemon.client.load("many", make_model([names], [index], [strings("y", ["N"])]))
    with gpud.connect(str(daemon.socket)) as client:
        assert client.model("many")([0, 19_999]).tolist() == [labels[0], labels[-1]]


def test_the_cli_reads_and_writes_text(daemon, tmp_path):
    table, records = tmp_path / "people.csv", tmp_path / "people.json"
    table.write_text(
        'name,City,AGE\nA,Oslo,15.5\nB,São Paulo,15\nC,"#1, ""the"" city",25\nD,elsewhere,1\n'
    )
    records.write_text(json.dumps({name: x.tolist() for name, x in CALL.items()}))
    for path in (table, records):
        report = json.loads(daemon.cli("infer", "net", path, "--json").stdout)
        assert report["outputs"]["label"] == {"dtype": "string", "shape": [4], "data": EXPECTED}
    lines = daemon.cli("infer", "net", table, "--id", "name").stdout.splitlines()
    assert lines[:3] == ["name,label", 'A,"\'=high, très"', "B,low"]
    assert "low" in daemon.cli("infer", "net", table).stdout


def test_text_in_another_encoding_is_never_misread(daemon, tmp_path):
    table = tmp_path / "people.csv"
    table.write_text("name,city,age\nZoë,Oslo,15\nB,São Paulo,15\n", encoding="cp1252")
    assert "line 3, column 2 is not UTF-8" in daemon.cli("infer", "net", table, check=False).stderr
    table.write_text("name,city,age\nZoë,Oslo,5\n", encoding="cp1252")
    refusal = daemon.cli("infer", "net", table, "--id", "name", "--json", check=False)
    assert "the id on line 2 is not UTF-8" in refusal.stderr
    daemon.cli("infer", "net", table, "--id", "name", "-o", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text(encoding="cp1252") == "name,label\nZoë,low\n"


def test_json_over_http(daemon):
    inputs = [
        {"name": name, "datatype": datatype, "shape": [4, 1], "data": CALL[name].tolist()}
        for name, datatype in (("city", "BYTES"), ("age", "FP32"))
    ]
    address, body = f"http://{daemon.http}/v2/models/net", json.dumps({"inputs": inputs}).encode()
    with urllib.request.urlopen(f"{address}/infer", body) as reply:
        (label,) = json.load(reply)["outputs"]
    assert (label["datatype"], label["data"]) == ("BYTES", EXPECTED)
    with urllib.request.urlopen(address) as reply:
        assert [port["datatype"] for port in json.load(reply)["inputs"]] == ["BYTES", "FP32"]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_tritons_clients(daemon, protocol):
    triton = pytest.importorskip(f"tritonclient.{protocol}")
    inputs = [triton.InferInput("city", [4, 1], "BYTES"), triton.InferInput("age", [4, 1], "FP32")]
    for each in inputs:
        each.set_data_from_numpy(CALL[each.name()])
    with triton.InferenceServerClient(getattr(daemon, protocol)) as client:
        labels = client.infer("net", inputs).as_numpy("label")
    assert [label.decode() for label in labels] == EXPECTED


def test_an_ensemble_takes_no_string_for_a_number(start_daemon, tmp_path):
    maps = [f'input_map {{ key: "{name}" value: "{name}" }}' for name in ("city", "age")]
    config = f"""platform: "ensemble" max_batch_size: 8
        input {{ name: "city" data_type: TYPE_INT64 dims: 1 }}
        input {{ name: "age" data_type: TYPE_FP32 dims: 1 }}
        output {{ name: "age" data_type: TYPE_FP32 dims: 1 }}
        ensemble_scheduling {{ step {{ model_name: "net" {" ".join(maps)} }} }}"""
    write_model(tmp_path / "both", config, {"1": None})
    daemon = start_daemon({"net": classifier(LABELS), "both": tmp_path / "both"})
    with pytest.raises(GpudError, match="'city' is int64, and string is needed"):
        daemon.model("both")


def test_a_triton_config_may_declare_strings(start_daemon, tmp_path):
    config = 'backend: "onnxruntime" output { name: "label" data_type: TYPE_STRING dims: -1 }'
    write_model(tmp_path, config, {"1/model.onnx": classifier(LABELS)})
    with gpud.connect(str(start_daemon({"net": tmp_path}).socket)) as client:
        assert client.model("net")(**CALL).tolist() == EXPECTED


@pytest.mark.parametrize("step", [node("Cast", "s", "y", to=1), node("Neg", "s", "y")])
def test_nothing_computes_with_a_code(daemon, step):
    with pytest.raises(GpudError, match="the type string is not supported"):
        daemon.client.load("bad", make_model([step], [strings("s", [2])], [tensor("y", [2])]))
