"""Local worker processes. Each has a pool to itself, so that a crash is traced to one job and spares the rest."""

import os
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait

# Unlike the standard pool, loky starts fresh processes without running the caller's script again.
from joblib.externals.loky import ProcessPoolExecutor

from lemmalens.studies.jobs.execution import ONE_THREAD, Job, execute, failure

_ATTEMPTS = 2
_DIED = f"Its worker process died, {_ATTEMPTS} times. It may need more memory; use fewer workers or a smaller model."


class Pool:
    """Processes start when first needed and stay for later calls, since importing torch takes seconds."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._workers: dict[int, ProcessPoolExecutor] = {}

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, str]]:
        waiting, idle = deque(jobs), deque(range(self._size))
        running: dict[Future[str], tuple[Job, int]] = {}
        deaths: Counter[str] = Counter()
        try:
            while waiting or running:
                while waiting and idle:
                    job, slot = waiting.popleft(), idle.popleft()
                    running[self._submit(job, slot)] = job, slot
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    job, slot = running.pop(future)
                    idle.append(slot)
                    error = future.exception()
                    if error is None:
                        yield job, future.result()
                    elif not isinstance(error, BrokenExecutor):
                        yield job, failure(job, f"{type(error).__name__}: {error}")
                    elif deaths[job.key] + 1 < _ATTEMPTS:
                        deaths[job.key] += 1
                        waiting.append(job)
                    else:
                        yield job, failure(job, _DIED)
        finally:
            if running:
                self.close()

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].shutdown(kill_workers=True)

    def _submit(self, job: Job, slot: int) -> Future[str]:
        if slot in self._workers:
            try:
                return self._workers[slot].submit(execute, job)
            except BrokenExecutor:
                self._workers.pop(slot).shutdown(kill_workers=True)
        self._workers[slot] = ProcessPoolExecutor(1, initializer=_start, initargs=(os.getpid(),), env=ONE_THREAD)
        return self._workers[slot].submit(execute, job)


def _start(driver: int) -> None:
    # Standard output belongs to the driver's results, and Ctrl-C to the driver, which then stops the workers.
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_leave_with, args=(driver,), daemon=True).start()


def _leave_with(driver: int) -> None:
    while os.getppid() == driver:
        time.sleep(1)
    os._exit(1)
