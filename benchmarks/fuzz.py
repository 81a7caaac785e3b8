"""Feed the parsers damaged files, under a cap on time and memory. Each must be read, or refused with a WorkbenchError.

    python -m benchmarks.fuzz --cases 2000
    python -m benchmarks.fuzz --only gguf --first 812 --cases 1  # one case again, with its traceback

It needs Linux.
"""

import argparse
import faulthandler
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

from tests.fuzzing.subjects import SUBJECTS, Fuzzer
from workbench import WorkbenchError

SECONDS, BYTES = 2, 1 << 29


class Hang(BaseException):
    pass


def hang(*_):
    raise Hang(f"more than {SECONDS} s")


def ran_out_of_memory(error):
    """Also if the package has turned that into an error of its own."""
    return error is not None and (
        isinstance(error, MemoryError) or "can't allocate memory" in str(error) or ran_out_of_memory(error.__context__)
    )


def attempt(use):
    """The outcome, and the error if it is a failure."""
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + BYTES, limits[1]))
    faulthandler.dump_traceback_later(60 * SECONDS, exit=True)  # no signal handler runs inside a call to C
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        use()
    except (Exception, Hang) as error:
        is_clear = isinstance(error, WorkbenchError) and not ran_out_of_memory(error)
        return ("refused", None) if is_clear else ("failed", error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        faulthandler.cancel_dump_traceback_later()
        resource.setrlimit(resource.RLIMIT_AS, limits)
    return "read", None


def place_of(error):
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((each for each in reversed(frames) if "/workbench/" in each.filename), frames[-1])
    return f"{type(error).__name__} at {frame.filename.rpartition('/workbench/')[2]}:{frame.lineno}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", type=int, default=2000, help="for each kind of file")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--only", nargs="+", choices=SUBJECTS, default=SUBJECTS)
    options = parser.parse_args()
    signal.signal(signal.SIGPROF, hang)
    warnings.simplefilter("ignore")
    total, places = Counter(), set()
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            fuzzer, counts, start = Fuzzer(name, Path(folder)), Counter(), time.process_time()
            for seed in range(options.first, options.first + options.cases):
                path = fuzzer.damage(seed)
                outcome, error = attempt(fuzzer.use)
                counts[outcome] += 1
                if error is not None and place_of(error) not in places:
                    places.add(place_of(error))
                    print(f"  {name} {seed}, {path.name}: {place_of(error)}: {str(error)!a:.200}")
                    if options.cases == 1:
                        traceback.print_exception(error)
        print(f"{name}: {dict(counts)} in {time.process_time() - start:.0f} s", flush=True)
        total += counts
    print(f"{total.total():,} cases: {dict(total)}")
    return bool(total["failed"])


if __name__ == "__main__":
    sys.exit(main())
