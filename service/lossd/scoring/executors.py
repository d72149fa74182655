"""The two ways to map `scan` over the shards. Both give the tallies in the shards' order, and stop at an error."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from lossd.cpu_quota import cpu_quota
from lossd.scoring.request import ScoreRequest
from lossd.scoring.scan import scan
from lossd.scoring.shards import Shard
from lossd.scoring.tally import Tally
from lossd_client.client import Methods
from lossd_client.errors import InvalidError, UnavailableError, clip

_Task: TypeAlias = tuple[Shard, Path | None]  # and where its rows' losses go
Progress: TypeAlias = Callable[[int, float], None]  # takes a task's place and the fraction of it that is done

_MOST_THREADS = 8  # each holds blocks of its own
_CONNECT_SECONDS = 10
_DASK_AHEAD = 4096


def on_threads(
    engine: Methods, request: ScoreRequest, tasks: Sequence[_Task], progress: Progress
) -> Generator[Tally, None, None]:
    stopped = threading.Event()

    def report(place: int, fraction: float) -> None:
        if stopped.is_set():
            raise CancelledError
        progress(place, fraction)

    # A network keeps every core busy by itself. A loss is quicker on one core, with files side by side.
    is_local, has_network = not request.backend.url, any(model.network for model in request.models)
    threads = 1 if is_local and has_network else min(cpu_quota(), _MOST_THREADS)
    with ExitStack() as opened:
        if is_local and not has_network:
            opened.enter_context(_one_torch_thread())
        pool = ThreadPoolExecutor(threads)
        opened.callback(pool.shutdown, cancel_futures=True)
        opened.callback(stopped.set)
        futures = (
            pool.submit(scan, engine, request, *task, partial(report, place)) for place, task in enumerate(tasks)
        )
        yield from _in_order(futures, ahead=4 * threads)


def on_dask(
    address: str, request: ScoreRequest, tasks: Sequence[_Task], progress: Progress
) -> Generator[Tally, None, None]:
    try:
        import distributed
    except ModuleNotFoundError:
        raise InvalidError("--dask needs Dask; install lossd with its `dask` extra") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UnavailableError(f"no Dask scheduler answers at {clip(address)} ({clip(error, 100)})") from None
    with client, client.get_executor(pure=False) as executor:
        request = replace(request, backend=request.backend.pinned(request.model.loss.name))
        futures = (executor.submit(_scan_on_worker, request, shard.absolute(), part) for shard, part in tasks)
        try:
            for place, tally in enumerate(_in_order(futures, ahead=_DASK_AHEAD)):
                progress(place, 1)
                yield tally
        except (distributed.KilledWorker, CancelledError, ImportError) as error:
            problem = f"the Dask cluster lost a task ({clip(error, 200)})"
            raise UnavailableError(f"{problem}; its workers need this version of lossd") from None
        finally:
            executor.shutdown(wait=False)


def _scan_on_worker(request: ScoreRequest, shard: Shard, part: Path | None) -> Tally:
    with request.backend.open() as engine:
        return scan(engine, request, shard, part, lambda _: None)


def _in_order(futures: Iterable[Future[Tally]], ahead: int) -> Iterator[Tally]:
    """Tasks are submitted only `ahead` of the one awaited, so that finished tallies do not pile up."""
    futures = iter(futures)
    waiting = deque(islice(futures, ahead))
    while waiting:
        yield waiting.popleft().result()
        waiting.extend(islice(futures, 1))


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
