"""The manual's examples, run against the demo model. A `console` block is not run."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from harness import run_cli
from harness.programs import PATIENCE_S, ROOT, find_library, find_python_package

DOCS, DIGITS = ROOT / "docs", ROOT / "client/examples/digits"
PAGES = sorted([*DOCS.glob("*.md"), *ROOT.glob("README.md")])

# What the C API's fragments take for granted.
C_PROGRAM = """
#include <gpud/gpud.h>
#include <stdlib.h>
enum { rows = 4, count = 3, in_bytes = rows * 64 * 4, out_bytes = rows * 10 * 4 };
static void finish(void *job, gpud_status status) { if (!job || status) exit(1); }
int main(void) {
    static float images[rows * 64], scores[rows * 10];
    static struct { gpud_tensor in, out; } jobs[count];
    gpud_client *client; gpud_model *model; gpud_queue *queue; gpud_error err = {0}; int open = 0;
    if (gpud_connect(NULL, NULL, &client, &err) || gpud_queue_open(client, &queue, &err) ||
        gpud_model_open(client, "digits", NULL, &model, &err))
        return 1;
    for (int i = 0; i < count; i++)
        jobs[i].in = (gpud_tensor){NULL, GPUD_FLOAT32, 2, {rows, 64}, images, in_bytes};
    FRAGMENTS
    return err.status;
}
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)


@pytest.fixture
def run(start_daemon, tmp_path):
    daemon = start_daemon({"digits": DIGITS / "digits.onnx"})
    shutil.copytree(DIGITS, tmp_path, dirs_exist_ok=True)
    env = os.environ | {"GPUD_SERVER": str(daemon.socket), "GPUD_LIBRARY": str(find_library())}
    env["PYTHONPATH"] = str(find_python_package())

    def run_there(*command):
        subprocess.run(command, cwd=tmp_path, env=env, timeout=PATIENCE_S, check=True)

    yield run_there
    assert daemon.model_report("digits")["requests"] > 0


@pytest.mark.parametrize("page", ["quick-start.md", "cli.md"])
def test_shell_examples(run, page):
    run("bash", "-eo", "pipefail", "-c", "".join(blocks(page, "sh")))


@pytest.mark.skipif(not find_python_package().is_dir(), reason="the Python package is not built")
@pytest.mark.parametrize("page", ["quick-start.md", "python.md"])
def test_python_examples(run, page):
    has_torch = all(map(importlib.util.find_spec, ["torch", "onnxscript"]))
    examples = [block for block in blocks(page, "python") if has_torch or "torch" not in block]
    run(sys.executable, "-c", "".join(examples))


@pytest.mark.skipif(not find_python_package().is_dir(), reason="the Python package is not built")
def test_the_readmes_example():
    pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    (example,) = blocks("../README.md", "python")
    env = os.environ | {"PYTHONPATH": str(find_python_package())}
    command = [sys.executable, "-c", example]
    printed = subprocess.check_output(command, env=env, text=True, timeout=PATIENCE_S)
    assert len(printed.splitlines()[-1].strip("[]").split()) == 2


@pytest.mark.skipif(not shutil.which("julia"), reason="no julia on PATH")
def test_julia_examples(run):
    run(
        "julia", f"--project={ROOT}/client/julia", "-t2", "-e", "".join(blocks("julia.md", "julia"))
    )


def test_c_examples(run, tmp_path):
    fragments = "".join(f"{{\n{block}}}\n" for block in blocks("c-api.md", "c"))
    (tmp_path / "main.c").write_text(C_PROGRAM.replace("FRAGMENTS", fragments))
    folder = find_library().parent
    run("cc", "main.c", f"-I{ROOT}/include", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lgpud")
    run("./a.out")


def test_the_other_commands_and_their_options_exist():
    text = "".join(page.read_text() for page in PAGES)
    commands = set(re.findall(r"^(?:\S+=\S+ )*gpud-cli ([^|#\n\\]*)", text, re.M))
    assert commands
    for command in commands:
        words = shlex.split(command)
        known = run_cli("--help", *words).stdout.split()
        assert [word for word in words if word.startswith("--") and word not in known] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
