"""The Debian package under a real systemd, in a virtual machine that has no network.

`./run test systemd` builds the package and runs this. systemd_guest.sh has the checks. The first
run makes the machine's disk from the host's Debian mirrors, and keeps it beside the package.
"""

import hashlib
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import find_program

GUEST = Path(__file__).with_name("systemd_guest.sh")
CHECKS = re.findall(r"^(check_\w+)\(\)", GUEST.read_text(), re.MULTILINE)
SYSTEM = ["systemd-sysv", "udev", "dbus", "kmod", "linux-image-cloud-amd64"]
UNIT = """[Unit]
After=multi-user.target
[Service]
ExecStart=bash /check.sh
StandardOutput=file:/dev/ttyS1
"""
KERNEL_FLAGS = (
    "root=/dev/nvme0n1 rw console=ttyS0 quiet panic=-1 systemd.wants=check.service "
    "systemd.mask=serial-getty@ttyS0.service"
)


def run(*command, cwd=None):
    env = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 1200}
    done = subprocess.run([*map(str, command)], cwd=cwd, env=env, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def make_machine(deb):
    """Gives a folder with a disk and a kernel, which have what the package depends on."""
    depends = re.findall(r"(?:^|, )([\w.+-]+)", run("dpkg-deb", "--field", deb, "Depends"))
    packages = ",".join(SYSTEM + sorted(depends))
    folder = deb.parent / f"machine-{hashlib.sha256(packages.encode()).hexdigest()[:8]}"
    if (folder / "disk.ext2").exists():
        return folder
    folder.mkdir(exist_ok=True)
    line = "deb $(REPO_URI) $(RELEASE) main"
    mirrors = run("apt-get", "indextargets", "--format", line, "Origin: Debian").splitlines()
    validity = run("apt-config", "dump", "Acquire::Check-Valid-Until").splitlines()
    flags = ["--variant=apt", f"--include={packages}", "--customize-hook=download /vmlinuz kernel"]
    flags += [f"--aptopt={option}" for option in validity]
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    run("mmdebstrap", *flags, suite, "new.ext2", *sorted(set(mirrors)), cwd=folder)
    run("resize2fs", "-f", folder / "new.ext2", "2G")
    (folder / "new.ext2").rename(folder / "disk.ext2")
    return folder


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    if platform.freedesktop_os_release()["ID"] != "debian" or platform.machine() != "x86_64":
        pytest.skip("the machine is Debian on x86-64, and the package must be built on the same")
    deb = max(Path(find_program("gpud")).parents[1].glob("gpud_*.deb"), key=os.path.getmtime)
    machine, folder = make_machine(deb), tmp_path_factory.mktemp("machine")
    run("cp", "--sparse=always", machine / "disk.ext2", folder / "disk")
    shutil.copy(deb, folder / "gpud.deb")
    shutil.copy(GUEST, folder / "check.sh")
    (folder / "check.service").write_text(UNIT)
    (folder / "copy").write_text(
        "write gpud.deb gpud.deb\nwrite check.sh check.sh\n"
        "cd /etc/systemd/system\nwrite check.service check.service\n"
    )
    run("debugfs", "-w", "-f", "copy", "disk", cwd=folder)

    # It has QEMU's default processor, for which OpenBLAS chooses instructions that are not there.
    flags = "-accel tcg -m 1G -nic none -display none -no-reboot -serial stdio -serial file:report"
    disk = "-drive file=disk,format=raw,if=none,id=d,cache=unsafe -device nvme,drive=d,serial=1"
    boot = ["-kernel", machine / "kernel", "-append", KERNEL_FLAGS]
    console = run("qemu-system-x86_64", *flags.split(), *disk.split(), *boot, cwd=folder)
    (folder / "disk").unlink()
    return (folder / "report").read_text(errors="replace") + console


@pytest.mark.parametrize("check", CHECKS)
def test_in_the_machine(report, check):
    found = re.search(rf"==== begin {check}\s(.*)==== end {check} (\d+)", report, re.DOTALL)
    assert found, report[-3000:]
    assert found[2] == "0", found[1]
