"""The operators of ai.onnx.ml, shaped as converters write them, against ONNX Runtime."""

import itertools
from collections import defaultdict

import numpy as np
import pytest
from onnx import helper, numpy_helper

from harness import GpudError, assert_outputs_close, make_model, reference, tensor

RANDOM = np.random.default_rng(0)
FEATURES = 4
MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]


def numbers(count):
    return RANDOM.normal(size=count).tolist()


def single(operator, dtype=np.float32, version=3, **attributes):
    outputs = [tensor("y", None)]
    if operator.endswith("Classifier"):
        outputs.insert(0, tensor("label", None, np.int64))
    names = [output.name for output in outputs]
    node = helper.make_node(operator, ["x"], names, domain="ai.onnx.ml", **attributes)
    model = make_model([node], [tensor("x", ["N", FEATURES], dtype)], outputs)
    model.opset_import[1].version = version
    return model


def forest(prefix, scores, modes=MODES[:1], trees=5):
    """Lopsided trees with whole thresholds. `scores(tree)` gives a leaf's {target: score}."""
    lists = defaultdict(list)

    def append(prefix, **values):
        for name, value in values.items():
            lists[f"{prefix}_{name}"].append(value)

    for tree in range(trees):
        depths = [0]
        for number, depth in enumerate(depths):
            is_leaf = depth == 7 or RANDOM.random() < (0.3 if depth else 0.1)
            append(
                "nodes",
                treeids=tree,
                nodeids=number,
                modes="LEAF" if is_leaf else str(RANDOM.choice(modes)),
                featureids=int(RANDOM.integers(FEATURES)),
                values=float(RANDOM.integers(-2, 3)),
                truenodeids=0 if is_leaf else len(depths),
                falsenodeids=0 if is_leaf else len(depths) + 1,
                missing_value_tracks_true=int(RANDOM.integers(2)),
            )
            depths += [] if is_leaf else [depth + 1] * 2
            for target, score in scores(tree).items() if is_leaf else ():
                append(prefix, treeids=tree, nodeids=number, ids=target, weights=float(score))
    return lists


def regressor(targets=1, modes=MODES[:1], **attributes):
    lists = forest("target", lambda _: dict(enumerate(numbers(targets))), modes)
    return single("TreeEnsembleRegressor", **lists | {"n_targets": targets} | attributes)


def classifier(labels, scores, **attributes):
    lists = forest("class", scores, trees=6)
    return single("TreeEnsembleClassifier", classlabels_int64s=labels, **lists | attributes)


def stump(**changes):
    lists = {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_featureids": [0, 0, 0],
        "nodes_values": [0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 2, 0],
        "target_treeids": [0, 0],
        "target_nodeids": [1, 2],
        "target_ids": [0, 0],
        "target_weights": [0.1, 0.8],
    }
    return single("TreeEnsembleRegressor", **lists | {"n_targets": 1} | changes)


def sets():
    members = [2, -3, 0, 1, -1, np.nan, 3, np.nan]
    return single(
        "TreeEnsemble",
        version=5,
        n_targets=2,
        tree_roots=[0],
        nodes_modes=numpy_helper.from_array(np.array([6, 6, 1], np.uint8)),
        nodes_featureids=[0, 1, 2],
        nodes_splits=numpy_helper.from_array(np.zeros(3, np.float32)),
        nodes_truenodeids=[1, 0, 2],
        nodes_trueleafs=[0, 1, 1],
        nodes_falsenodeids=[2, 1, 3],
        nodes_falseleafs=[0, 1, 1],
        membership_values=numpy_helper.from_array(np.array(members, np.float32)),
        leaf_targetids=[0, 1, 0, 1],
        leaf_weights=numpy_helper.from_array(np.array([1, 2, 3, 4], np.float32)),
    )


TREES = {
    "boosted": regressor(base_values=[0.5]),
    "every_mode": regressor(2, MODES),
    "doubles": regressor(dtype=np.float64),
    "integers": classifier([1, 2, 3], lambda _: dict(enumerate(numbers(3))), dtype=np.int64),
    **{
        f"aggregate_{name}": regressor(3, aggregate_function=name, base_values=numbers(3))
        for name in ("AVERAGE", "MIN", "MAX")
    },
    "probit": stump(post_transform="PROBIT"),
    "random_forest": classifier([7, 3, 5], lambda _: dict(enumerate(RANDOM.random(3) / 6))),
    "random_forest_binary": classifier([4, 9], lambda _: {0: RANDOM.random() / 6}),
    "boosted_binary": classifier(
        [0, 1], lambda _: {0: RANDOM.normal()}, post_transform="LOGISTIC", base_values=[0.3]
    ),
    "margin_binary": classifier([0, 1], lambda _: {0: RANDOM.normal()}),
    "boosted_classes": classifier(
        [0, 1, 2],
        lambda tree: {tree % 3: RANDOM.normal()},
        post_transform="SOFTMAX",
        base_values=numbers(3),
    ),
    "sets": sets(),
}

MODELS = {
    **TREES,
    "imputer": single("Imputer", imputed_value_floats=numbers(4), replaced_value_float=np.nan),
    "scaler": single("Scaler", np.int64, offset=numbers(4), scale=numbers(4)),
    "binarizer": single("Binarizer", threshold=1.0),
    "one_hot": single("OneHotEncoder", np.int64, cats_int64s=[2, -1, 0]),
    "labels": single("LabelEncoder", np.int64, keys_int64s=[2, -1], values_floats=numbers(2)),
    "regression": single(
        "LinearRegressor", coefficients=numbers(8), intercepts=[1.0, 2.0], targets=2
    ),
    **{f"norm_{norm}": single("Normalizer", norm=norm) for norm in ("MAX", "L1", "L2")},
    **{
        f"linear_{classes}_{transform}": single(
            "LinearClassifier",
            classlabels_ints=[5, 8, 2][:classes],
            coefficients=numbers(classes * FEATURES),
            intercepts=numbers(classes),
            post_transform=transform,
        )
        for classes, transform in itertools.product([2, 3], TRANSFORMS)
    },
}

# What the message says: the model.
REFUSED = {
    "has a cycle": stump(nodes_modes=["BRANCH_LEQ", "BRANCH_LT", "LEAF"]),
    "its own child": stump(nodes_truenodeids=[0, 0, 0]),
    "tree 0 has no node 9": stump(nodes_falsenodeids=[9, 0, 0]),
    "tree 0 has two nodes 1": stump(nodes_nodeids=[0, 1, 1]),
    "reads feature 4 of 4": stump(nodes_featureids=[4, 0, 0]),
    "scores target 1 of 1": stump(target_ids=[0, 1]),
    "'nodes_values' has 1 values; expected 3": stump(nodes_values=[0.0]),
    "targets are more than": stump(n_targets=2**62),
    "two different base values": classifier([0, 1], lambda _: {0: 0.1}, base_values=[0.1, -0.3]),
    "3 coefficients do not fit 4 features": single("LinearRegressor", coefficients=numbers(3)),
    "'coefficients' is missing": single("LinearClassifier"),
    "computed as strings": single(
        "LinearClassifier", classlabels_strings=["a"], coefficients=numbers(4)
    ),
}


@pytest.fixture(scope="module")
def daemon(start_module_daemon, device):
    refused = {f"refused{i}": model for i, model in enumerate(REFUSED.values())}
    strict = single("OneHotEncoder", np.int64, cats_int64s=[1, 2], zeros=0)
    both = classifier(
        [0, 1], lambda _: {0: 0.25, 1: -0.25}, base_values=[-2.0, 2.0], post_transform="LOGISTIC"
    )
    return start_module_daemon(MODELS | refused | {"strict": strict, "both": both}, device=device)


@pytest.mark.parametrize("name", MODELS)
def test_matches_onnx_runtime_row_by_row(daemon, name):
    """Whole features often equal a threshold. Trees and the imputer also get missing ones."""
    element = MODELS[name].graph.input[0].type.tensor_type.elem_type
    random = np.random.default_rng(1)
    x = random.integers(-3, 4, (300, FEATURES)).astype(helper.tensor_dtype_to_np_dtype(element))
    x[0] = 0
    if x.dtype.kind == "f" and (name in TREES or name == "imputer"):
        x[random.random(x.shape) < 0.1] = np.nan
    expected = reference(MODELS[name])({"x": x})
    assert_outputs_close(daemon.model(name).infer({"x": x}), expected, 1e-5)
    assert daemon.model_report(name)["batching"] == "rows"


def test_two_scored_classes_each_get_their_base_value(daemon):
    """CatBoost writes this form, and ONNX Runtime's answer for it is not CatBoost's."""
    outputs = daemon.model("both").infer({"x": np.zeros((1, FEATURES), np.float32)})
    margins = np.array([[6 * 0.25 - 2, 2 - 6 * 0.25]])
    assert_outputs_close(outputs, {"label": [1], "y": 1 / (1 + np.exp(-margins))})


def test_an_unknown_category_fails_its_request_if_the_model_says_so(daemon):
    with pytest.raises(GpudError, match="OneHotEncoder"):
        daemon.model("strict").infer({"x": [[1, 2, 3, 1]]})
    hot = daemon.model("strict").infer({"x": [[1, 2, 2, 1]]})["y"]
    assert hot.tolist() == [[[1, 0], [0, 1], [0, 1], [1, 0]]]


@pytest.mark.parametrize(("number", "message"), list(enumerate(REFUSED)))
def test_a_bad_model_is_refused_with_its_numbers(daemon, number, message):
    with pytest.raises(GpudError) as caught:
        daemon.model(f"refused{number}").infer({"x": np.zeros((1, FEATURES), np.float32)})
    assert message in caught.value.message
