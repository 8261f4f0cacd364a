"""Today's header, library and Python package have all that a release's had."""

import json
import re
import sys

from builds import HERE, run


def declarations(build):
    """The header without its comments."""
    return re.sub(r"/\*.*?\*/", "", (build.include / "gpud/gpud.h").read_text(), flags=re.S)


def write_program(path, body):
    path.write_text(f"#include <gpud/gpud.h>\n#include <stdio.h>\n{body}\n")
    return path


def test_every_symbol_is_still_exported(release, today):
    def exports(build):
        listing = run("nm", "--dynamic", "--defined-only", build.lib / "libgpud.so")
        return set(re.findall(r" (gpud_\w+)", listing))

    assert "gpud_infer" in exports(release)
    assert exports(release) - exports(today) == set()


def test_every_function_keeps_its_type(release, today, tmp_path):
    """The compiler refuses a use of a name that is gone, and a second declaration that differs."""
    functions = re.findall(r"^GPUD_API ([^(]*?(\w+)\(.*?;)", declarations(release), re.M | re.S)
    assert functions
    lines = [f"void *use_{name} = {name};\n{prototype}" for prototype, name in functions]
    program = write_program(tmp_path / "main.c", "\n".join(lines))
    run("cc", "-fsyntax-only", f"-I{today.include}", program)


def test_every_constant_and_field_keeps_its_value_and_place(release, today, tmp_path):
    header = declarations(release)
    expressions = re.findall(r"\b(GPUD_\w+) (?:= )?-?\d", header)
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", header, re.S):
        for field in re.findall(r"(\w+)(?:\[\w+\]|\)\(.*\))?;", body):
            expressions += [f"offsetof({struct}, {field})", f"sizeof((({struct} *)0)->{field})"]
    assert {"GPUD_LOST", "offsetof(gpud_connect_options, interrupted)"} <= set(expressions)
    # The other structs may grow at their ends.
    expressions += ["sizeof(gpud_error)", "sizeof(gpud_tensor)"]

    prints = [f'printf("{each} = %lld\\n", (long long){each});' for each in expressions]
    program = write_program(tmp_path / "main.c", "\n".join(["int main(void) {", *prints, "}"]))

    def values(build):
        run("cc", f"-I{build.include}", program, "-o", tmp_path / "main")
        return run(tmp_path / "main").splitlines()

    assert values(today) == values(release)


def test_every_python_name_and_argument_still_exists(release, today):
    def facts(build):
        listing = run(sys.executable, HERE / "python_names.py", PYTHONPATH=build.python)
        return set(json.loads(listing))

    promised = facts(release)
    assert {"connect takes the keyword token", "Settings.max_batch exists"} <= promised
    assert sorted(promised - facts(today)) == []
