"""Fixtures. A test that takes `release` runs once for each line of releases.txt."""

import pytest

from builds import find_releases, find_today
from samples import scaler, unsupported


@pytest.fixture(scope="session")
def today():
    return find_today()


@pytest.fixture(scope="session", params=find_releases(), ids=lambda build: build.name)
def release(request):
    if not request.param.gpud.exists():
        pytest.fail(f"the release {request.param.name} is not built; use ./run test compat")
    return request.param


@pytest.fixture
def builds(release, today):
    """For tests whose cases name the builds that they combine."""
    return {"release": release, "today": today}


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder of files for clients to load and to send."""
    folder = tmp_path_factory.mktemp("files")
    (folder / "triple.onnx").write_bytes(scaler(3).SerializeToString())
    (folder / "unsupported.onnx").write_bytes(unsupported().SerializeToString())
    (folder / "x.csv").write_text("1,2,3,4\n5,6,7,8\n")
    (folder / "narrow.csv").write_text("1,2,3\n")
    return folder
