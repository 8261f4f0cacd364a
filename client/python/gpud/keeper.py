"""Runs a private daemon for as long as its owner lives, and then removes its folder.

Usage: keeper.py OWNER_PID FOLDER PROGRAM [FLAG]...

serve() runs this as a script, so it imports nothing of gpud. The daemon cannot simply be told to
die with its owner: Linux ties that to the thread that started it, and the folder would stay.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys

PR_SET_PDEATHSIG = 1
WATCH_SECONDS = 0.2


def main(owner: int, folder: str, command: list[str]) -> int:
    events = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
    signal.signal(signal.SIGCHLD, lambda *_: None)  # The owner may have been ignoring it.
    signal.pthread_sigmask(signal.SIG_SETMASK, events)
    keeper = os.getpid()

    def end_with_keeper() -> None:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != keeper:
            os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    try:
        daemon = subprocess.Popen(command, preexec_fn=end_with_keeper)
        while os.getppid() == owner and daemon.poll() is None:
            event = signal.sigtimedwait(events, WATCH_SECONDS)
            if event and event.si_signo != signal.SIGCHLD:
                break
        daemon.terminate()
        code = daemon.wait()
        return code if code >= 0 else 128 - code
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
