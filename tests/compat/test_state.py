"""Today's daemon finds in a release's state directory all that the release itself finds there."""

import json
import shutil

import numpy as np
import pytest

from samples import WIDTH, scaler, weights

ODD_NAME = 'a "b" 100% é'
SETTINGS = {
    "precision": "fp16",
    "max_batch": 7,
    "batch_delay_us": 50,
    "priority": 1,
    "keep_versions": 3,
    "warm_up": "x=2x4",
}


def fill(client):
    """The model directory has "file" and "overridden"."""
    client.load("tuned", scaler(1), **SETTINGS)
    for factor in (2, 3, 4):
        client.load("tuned", weights(factor))
    client.load("overridden", weights(5))
    client.load(ODD_NAME, scaler(6))
    client.load("rolled-back", scaler(7))
    client.unload("rolled-back", client.load("rolled-back", scaler(8)))
    client.load("unsaved", scaler(9))
    client.load("unsaved", weights(10), persist=False)
    client.load("unloaded", scaler(11))
    client.unload("unloaded")


def served(client):
    """Each model's settings, and the factor that each of its versions computes."""
    found = {}
    for model in client.report("models")["models"]:
        name, x = model["name"], np.ones((1, WIDTH), np.float32)
        assert model["state"] == "ready" and "error" not in model, model
        factors = {v: client.model(name, v).infer({"x": x})["y"][0, 0] for v in model["versions"]}
        found[name] = model["precision"], model["max_batch"] == SETTINGS["max_batch"], factors
    return found


def saved_settings(state):
    """Reports leave out some settings, so they are read from the records."""
    return {
        (path.parent.name, saved["version"], key, value)
        for path in state.glob("versions/*/record.json")
        for saved in json.loads(path.read_text())["saved"]
        for key, value in saved["settings"].items()
    }


def carry_on(daemon, build):
    """What a build serves at its start, after one more load of each model, and after a restart."""
    daemon.program = build.gpud
    daemon.start()
    stages = [served(daemon.client)]
    for name in stages[0]:
        daemon.client.load(name, weights(20))
    daemon.client.load("unloaded", scaler(21))
    stages.append(served(daemon.client))
    daemon.stop()
    daemon.start()
    stages.append(served(daemon.client))
    daemon.stop()
    return stages


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_releases_state_directory_opens_whole(release, today, tmp_path, ending):
    state, copy = tmp_path / "state", tmp_path / "copy"
    models = {"file": scaler(12), "overridden": scaler(13)}
    with release.daemon(models, flags=["--state", state]) as daemon:
        fill(daemon.client)
        getattr(daemon, ending)()
        shutil.copytree(state, copy)

        promised = carry_on(daemon, release)
        assert promised[0]["tuned"] == ("fp16", True, {2: 2, 3: 3, 4: 4})
        assert len(promised[0]) == 6
        settings = saved_settings(state)
        assert ("tuned", 5, "batch_delay_us", 50) in settings

        shutil.rmtree(state)
        copy.rename(state)
        assert carry_on(daemon, today) == promised
        assert settings - saved_settings(state) == set()
