"""Good, bad and abandoned requests for ten minutes, while workers are killed at random.

python -m benchmarks.soak [--seconds 600] [--seed 0]

It exits with 1 unless every answer was right, every acknowledged write is still there, no abandoned training was
stored, and the one worker that is never killed ends with the memory that it had after warming up.
"""

import argparse
import json
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from benchmarks.soak_calls import Caller, RefusedError
from benchmarks.targets import LOSSD, Running, megabytes, running

_WORKERS, _CALLERS, _KILLS = 3, 6, 20
_SETTINGS = {"LOSSD_WORKERS": str(_WORKERS), "LOSSD_MAX_BODY": "20MB", "LOSSD_MAX_IN_FLIGHT": "40MB"}
_WARM_UP_SHARE = 0.2
_MOST_GROWTH = 0.05


class Soak:
    def __init__(self, server: Running, seed: int) -> None:
        self.server, self.caller, self.random = server, Caller(server.port), random.Random(seed)
        self.outcomes, self.problems = Counter[str](), list[str]()
        self.kills: dict[int, float] = {}  # when each worker was killed
        self._lock = threading.Lock()

    def log(self) -> list[dict[str, object]]:
        return [json.loads(line) for line in self.server.log.read_text().split("\n")[:-1]]

    def workers(self) -> list[int]:
        started = (int(str(entry["pid"])) for entry in self.log() if entry["message"] == "ready")
        return [pid for pid in started if pid not in self.kills]

    def run(self, seconds: float, kills: int = 0) -> None:
        end = time.monotonic() + seconds
        with ThreadPoolExecutor(_CALLERS) as pool:
            callers = [pool.submit(self._call_until, end, self.random.getrandbits(32)) for _ in range(_CALLERS)]
            for moment in sorted(end - self.random.uniform(0, seconds) for _ in range(kills)):
                time.sleep(max(moment - time.monotonic(), 0))
                if victims := self.workers()[1:]:
                    self.kills[victim := self.random.choice(victims)] = time.monotonic()
                    os.kill(victim, signal.SIGKILL)
            for caller in callers:
                caller.result()

    def at_rest(self) -> float:
        """The megabytes of the worker that is spared, once all are up and have given back what they kept."""
        while len(self.workers()) < _WORKERS:
            time.sleep(0.1)
        time.sleep(8)
        return megabytes(self.workers()[0], "VmRSS")

    def audit(self) -> Iterator[str]:
        yield from self.caller.audit()
        errors = [entry for entry in self.log() if entry["level"] == "error"]
        if sorted(str(entry.get("worker_pid")) for entry in errors) != sorted(map(str, self.kills)):
            yield f"the log's errors are not just the {len(self.kills)} deaths: {errors[-3:]}"

    def _call_until(self, end: float, seed: int) -> None:
        chance = random.Random(seed)
        while (started := time.monotonic()) < end:
            call = chance.choice(self.caller.calls)
            try:
                call(chance)
                outcome = call.__name__
            except RefusedError:
                outcome = "overloaded"
            except Exception as error:
                killed = any(moment > started - 1 for moment in list(self.kills.values()))
                outcome = "cut off by a kill" if killed and isinstance(error, Caller.CUT_OFF) else "wrong"
                if outcome == "wrong":
                    self.problems.append(f"{call.__name__}: {error!r:.300}")
            with self._lock:
                self.outcomes[outcome] += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with running(replace(LOSSD, variables=_SETTINGS)) as server:
        soak = Soak(server, options.seed)
        soak.run(options.seconds * _WARM_UP_SHARE)
        before = soak.at_rest()
        soak.run(options.seconds * (1 - _WARM_UP_SHARE), kills=max(round(_KILLS * options.seconds / 600), 2))
        after = soak.at_rest()
        problems = [*soak.problems, *soak.audit()]
    if after > before * (1 + _MOST_GROWTH):
        problems.append("the spared worker has grown")
    print(f"{soak.outcomes.total()} calls: {dict(soak.outcomes.most_common())}")
    print(f"{len(soak.kills)} workers killed, {len(soak.caller.written)} writes acknowledged and read back")
    print(f"the spared worker held {before:.0f} MB after warming up, and {after:.0f} MB at the end")
    print(f"{len(problems)} problems", *problems[:20], sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
