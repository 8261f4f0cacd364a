"""Installs gpud in each way that the manual gives, outside the checkout, and runs an inference.

`./run test install` builds the package and the wheel, and runs this. Nothing is installed outside a
temporary folder. pip needs its index.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
BUILD = Path(shutil.which("gpud") or CHECKOUT / "build/bin/gpud").parents[1]

# What first.c prints, and what the other languages print for the same picture.
ANSWER = re.compile(r"P\(it is a 1\) = (0\.9|1\.0)\d*\n")
PYTHON = """
import gpud, numpy
stroke = numpy.zeros((1, 8, 8)); stroke[..., 3:5] = 16
print(f"P(it is a 1) = {gpud.connect().model('digits')(stroke.reshape(1, 64))[0, 1]:.3f}")
"""
SERVE = f"""
import gpud
with gpud.serve("digits.onnx", device="cpu") as client:
    exec({PYTHON!r})
    print(open(f"/proc/{{client.status()['pid']}}/maps").read())
"""
# What a manylinux wheel may take from the system, of the libraries that gpud uses.
MANYLINUX = {"libc", "libm", "libmvec", "libgcc_s", "libstdc++", "libz", "libatomic"}
JULIA = """
using Gpud
stroke = zeros(8, 8); stroke[4:5, :] .= 16
println("P(it is a 1) = ", Gpud.model(Gpud.connect(), "digits")(reshape(stroke, 64, 1))[2])
"""
CMAKE = """
cmake_minimum_required(VERSION 3.25)
project(first C)
{find}
add_executable(first {source})
target_link_libraries(first gpud::gpud)
"""


def run(*command, cwd="/", **variables):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("GPUD_")}
    env = inherited | {"PYTHONPATH": ""} | {key: str(value) for key, value in variables.items()}
    done = subprocess.run([*map(str, command)], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def dpkg(root, *arguments):
    (root / "var/lib/dpkg/updates").mkdir(parents=True, exist_ok=True)
    (root / "var/lib/dpkg/status").touch()
    flags = ["--force-depends,not-root,script-chrootless", f"--log={root}/dpkg.log"]
    run("dpkg", f"--root={root}", *flags, *arguments, PATH=f"{os.environ['PATH']}:/usr/sbin:/sbin")


@pytest.fixture(scope="module")
def deb():
    return max(BUILD.glob("gpud_*.deb"), key=os.path.getmtime)


@pytest.fixture(scope="module")
def root(deb, tmp_path_factory):
    folder = tmp_path_factory.mktemp("root")
    dpkg(folder, "--install", deb)
    return folder


@pytest.fixture(scope="module")
def server(root):
    """The installed daemon, with the installed configuration and models."""
    socket, state = root / "gpud.sock", root / "var/lib/gpud"
    flags = ["--config", root / "etc/gpud/gpud.ini", "--models", state / "models", "--device=cpu"]
    with subprocess.Popen([root / "usr/bin/gpud", *flags, "--socket", socket]) as daemon:
        while daemon.poll() is None and not socket.exists():
            time.sleep(0.01)
        yield socket
        daemon.terminate()
    assert daemon.returncode == 0


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """A git repository with the checkout's files as they are now."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    files = [name for name in listed.splitlines() if (CHECKOUT / name).exists()]
    run("cp", "--parents", *files, folder, cwd=CHECKOUT)
    run("git", "init", "--initial-branch=main", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Copy", cwd=folder)
    return f"file://{folder}"


def library_of(root):
    return next(root.glob("usr/**/libgpud.so.0"))


def test_the_package_serves_the_demo_model(root, server):
    digits, cli = root / "usr/share/gpud/digits", root / "usr/bin/gpud-cli"
    assert "[360, 10]" in run(cli, "infer", "digits", digits / "images.csv", GPUD_SERVER=server)
    assert "by rows" in run(cli, "inspect", digits / "digits.onnx")


def test_the_package_sets_up_the_service_and_needs_no_cuda(root, deb):
    assert re.search("^gpud:", (root / "etc/passwd").read_text(), re.MULTILINE)
    for link in ("sockets.target.wants/gpud.socket", "multi-user.target.wants/gpud.service"):
        assert (root / "etc/systemd/system" / link).is_symlink()
    assert "ExecStart=/usr/bin/gpud " in (root / "usr/lib/systemd/system/gpud.service").read_text()
    depends = run("dpkg-deb", "--field", deb, "Depends")
    assert "libuv1" in depends
    assert not re.search("cuda|cublas|cudnn|nvrtc", depends)
    assert sorted(os.listdir(root / "usr/bin")) == ["gpud", "gpud-cli", "gpud-inspect"]


def test_an_upgrade_keeps_settings_and_models_and_a_purge_keeps_models(deb, tmp_path):
    settings, models = tmp_path / "etc/gpud/gpud.ini", tmp_path / "var/lib/gpud/models"
    dpkg(tmp_path, "--install", deb)
    settings.write_text("[device]\nprecision = fp16\n")
    (models / "digits.onnx").rename(models / "mine.onnx")
    dpkg(tmp_path, "--install", deb)
    assert "fp16\n" in settings.read_text()
    assert "models" not in settings.read_text()
    dpkg(tmp_path, "--purge", "gpud")
    assert os.listdir(models) == ["mine.onnx"]
    assert not settings.exists()
    assert not list(tmp_path.glob("etc/systemd/**/gpud*"))


@pytest.mark.parametrize(
    ("page", "word"), [("gpud", "--models"), ("gpud-cli", "--batch-delay"), ("gpud.ini", "warm-up")]
)
def test_man_pages_have_the_options(root, page, word):
    assert word in run("man", "-M", root / "usr/share/man", page, LC_ALL="C")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("gpud-cli un", "unload"),
        ("gpud-cli --json infer d", "digits"),
        ("gpud-cli --server = {server} bench --rows 2 d", "digits"),
        ("gpud-cli load net --max", "--max-batch"),
        ("gpud --precision fp", "fp32 fp16"),
        ("gpud --mod", "--models"),
    ],
)
def test_bash_completes(root, server, line, expected):
    words = line.format(server=server).split()
    script = f"""source {root}/usr/share/bash-completion/completions/$1
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _${{1/-/_}} $1; echo "${{COMPREPLY[*]}}" """
    variables = {"PATH": f"{root}/usr/bin:/usr/bin:/bin"}
    variables["GPUD_SERVER"] = root / "absent.sock" if "--server" in words else server
    assert run("bash", "-c", script, "bash", *words, **variables) == f"{expected}\n"


def test_the_library_has_a_soname_and_exports_only_its_api(root):
    assert "soname: [libgpud.so.0]" in run("readelf", "-d", library_of(root))
    exported = run("nm", "-D", "--defined-only", "-j", library_of(root)).split()
    header = (root / "usr/include/gpud/gpud.h").read_text()
    assert set(exported) == set(re.findall(r"^GPUD_API [^(]*\b(gpud_\w+)\(", header, re.MULTILINE))


def test_c_builds_by_pkg_config(root, server, tmp_path):
    folder = library_of(root).parent
    flags = run("pkg-config", "--cflags", "--libs", "gpud", PKG_CONFIG_PATH=folder / "pkgconfig")
    run("cc", root / "usr/share/gpud/first.c", *flags.split(), "-o", tmp_path / "first")
    assert ANSWER.fullmatch(run(tmp_path / "first", GPUD_SERVER=server, LD_LIBRARY_PATH=folder))


def build_with_cmake(folder, root, find, *flags):
    source = root / "usr/share/gpud/first.c"
    (folder / "CMakeLists.txt").write_text(CMAKE.format(find=find, source=source))
    run("cmake", "-G", "Ninja", "-B", "build", *flags, cwd=folder)
    run("cmake", "--build", "build", cwd=folder)
    return folder / "build/first"


def test_c_builds_by_fetch_content_with_only_protobuf_c(root, server, url, tmp_path):
    (tmp_path / "only").mkdir()
    shutil.copy(run("pkg-config", "--path", "libprotobuf-c").strip(), tmp_path / "only")
    find = f"""set(ENV{{PKG_CONFIG_LIBDIR}} {tmp_path}/only)
        include(FetchContent)
        FetchContent_Declare(gpud GIT_REPOSITORY {url} GIT_TAG main)
        FetchContent_MakeAvailable(gpud)"""
    assert ANSWER.fullmatch(run(build_with_cmake(tmp_path, root, find), GPUD_SERVER=server))


def test_a_client_only_build_installs_and_find_package_finds_it(root, server, url, tmp_path):
    run("git", "clone", url, "source", cwd=tmp_path)
    flags = ["-G", "Ninja", "-DGPUD_DAEMON=OFF", "-DCMAKE_BUILD_TYPE=None"]
    run("cmake", "-S", "source", "-B", "client", *flags, cwd=tmp_path)
    run("cmake", "--build", "client", cwd=tmp_path)
    run("cmake", "--install", "client", "--prefix", tmp_path / "prefix", cwd=tmp_path)
    shutil.rmtree(tmp_path / "client")
    assert os.listdir(tmp_path / "prefix/bin") == ["gpud-cli"]
    assert "1 ready" in run(tmp_path / "prefix/bin/gpud-cli", "status", GPUD_SERVER=server)
    find, where = "find_package(gpud 0.1 REQUIRED)", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix"
    assert ANSWER.fullmatch(run(build_with_cmake(tmp_path, root, find, where), GPUD_SERVER=server))


def test_the_python_client_installs_from_a_git_url_and_from_a_wheel(server, url, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python, pip = tmp_path / "venv/bin/python", tmp_path / "venv/bin/pip"
    source = f"git+{url}#subdirectory=client/python"
    run(pip, "install", source)
    assert ANSWER.fullmatch(run(python, "-c", PYTHON, GPUD_SERVER=server))
    version = run(python, "-c", "import gpud; print(gpud.__version__)").strip()

    run(pip, "uninstall", "-y", "gpud")
    run(pip, "wheel", "--no-deps", "-w", tmp_path, source)
    run(pip, "install", "--no-index", *tmp_path.glob(f"gpud-{version}-cp311-abi3-*.whl"))
    assert ANSWER.fullmatch(run(python, "-c", PYTHON, GPUD_SERVER=server))


@pytest.fixture
def home():
    """A folder with a virtual environment, which any user may read."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        shutil.copy(CHECKOUT / "client/examples/digits/digits.onnx", folder)
        run("/usr/bin/python3", "-m", "venv", folder)
        yield Path(folder)


def assert_serves(home):
    """Returns the libraries that the daemon had loaded."""
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    user = [*(nobody if os.geteuid() == 0 else []), "env", "-i", "PATH=/usr/bin:/bin"]
    answer, _, maps = run(*user, home / "bin/python", "-c", SERVE, cwd=home).partition("\n")
    assert ANSWER.fullmatch(f"{answer}\n")
    assert "by rows" in run(*user, home / "bin/gpud-cli", "inspect", home / "digits.onnx")
    assert run(*user, home / "bin/gpud", "--version").startswith("gpud ")
    return set(re.findall(r"/\S+\.so\b\S*", maps))


def test_the_wheel_serves_with_only_its_own_libraries_and_the_c_runtime(home):
    run(home / "bin/pip", "install", "--only-binary=:all:", *CHECKOUT.glob("dist/gpud-*.whl"))
    foreign = {Path(path).name for path in assert_serves(home) if not path.startswith(str(home))}
    assert {name.partition(".")[0] for name in foreign if not name.startswith("ld-")} <= MANYLINUX


def test_the_wheel_has_the_licence_of_every_library_in_it():
    (path,) = CHECKOUT.glob("dist/gpud-*.whl")
    root = zipfile.Path(path)
    (licences,) = (item / "licenses" for item in root.iterdir() if item.suffix == ".dist-info")
    rows = (line.split("\t") for line in (licences / "libraries.tsv").read_text().splitlines()[1:])
    packages = {library: package for library, package, *_ in rows}
    assert set(packages) == {"xxhash.h"} | {item.name for item in (root / "gpud.libs").iterdir()}
    for package in packages.values():
        assert "copyright" in (licences / package / "copyright").read_text().lower()
    assert "LESSER GENERAL PUBLIC" in (licences / "common-licenses/LGPL-3").read_text()


def test_the_git_url_gives_a_daemon_that_serves(home, url):
    run(home / "bin/pip", "install", f"git+{url}")
    assert_serves(home)


@pytest.mark.skipif(not shutil.which("julia"), reason="no julia on PATH")
def test_julia_installs_from_a_git_url(root, server, url, tmp_path):
    # The package needs no registry, so an empty one keeps Pkg from fetching the usual one.
    registry = tmp_path / "depot/registries/Empty"
    registry.mkdir(parents=True)
    (registry / "Registry.toml").write_text(
        'name = "Empty"\nuuid = "00000000-0000-4000-8000-000000000000"\nrepo = ""\n[packages]\n'
    )
    julia = ["julia", f"--project={tmp_path}/project", "-e"]
    variables = {"JULIA_DEPOT_PATH": f"{tmp_path}/depot:", "JULIA_PKG_SERVER": ""}
    run(*julia, f'using Pkg; Pkg.add(url="{url}", subdir="client/julia")', **variables)
    variables |= {"GPUD_SERVER": server, "LD_LIBRARY_PATH": library_of(root).parent}
    assert ANSWER.fullmatch(run(*julia, JULIA, **variables))
