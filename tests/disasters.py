"""Real kills and real write failures, in a child process."""

import gc
import itertools
import os
import resource
import signal
import sys
import traceback

import torch

import workbench

_CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.chmod", "os.truncate")


def _in_child(work):
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            os._exit(work() or 0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def killed_at(step, work):
    """Run `work` until just before its change number `step` to the file system. False if it ended before that."""
    changes = itertools.count()

    def kill(event, arguments):
        is_change = event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_change and next(changes) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def run():
        sys.addaudithook(kill)
        work()

    status = _in_child(run)
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def fails_cleanly_on_full_disk(room, work):
    """Whether `work`, with no file allowed past `room` bytes, raises an error that says so and leaves Python alive."""

    def run():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        status = 2
        try:
            work()
        except workbench.WorkbenchError as error:
            status = 0 if "File too large" in str(error) else 3
        gc.collect()  # a writer that was left open may abort here
        return status

    return _in_child(run) == 0
