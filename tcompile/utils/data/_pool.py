"""The training process's side of a loader's workers: it starts them, keeps them busy, and ends them."""

from __future__ import annotations

import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from multiprocessing.util import Finalize
from queue import SimpleQueue
from typing import Any, NamedTuple

from ...core.state import state
from ._channel import Channel
from ._fetch import Fetcher
from ._pin import pinned
from ._worker import GRACE, Ended, Failure, WorkerInfo, work


class Settings(NamedTuple):
    """The loader's attributes of these names. A pool that kept the loader itself would form a cycle."""

    num_workers: int
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    prefetch_factor: int
    persistent_workers: bool
    in_order: bool
    timeout: float
    pin_memory: bool


class Worker:
    """A process, and a thread here that receives and pins its batches while training goes on."""

    def __init__(self, info: WorkerInfo, fetcher: Fetcher, settings: Settings) -> None:
        context, pins = settings.multiprocessing_context or multiprocessing, settings.pin_memory
        ours, theirs = socket.socketpair()
        self._number, self._channel = info.id, Channel(ours)
        self._unanswered: SimpleQueue[Future[Any] | None] = SimpleQueue()
        self.receiver = threading.Thread(target=self._receive, args=(pins, state.gpu), daemon=True)
        self._process = context.Process(
            target=work, args=(theirs, info, fetcher, settings.worker_init_fn), daemon=True
        )
        try:
            self._process.start()
        except BaseException:
            self._channel.close()
            raise
        finally:
            theirs.close()

    def ask(self, epoch: int, request: Any) -> Future[Any]:
        """The result will be a batch, a `Failure`, or one of `Ended`."""
        answer: Future[Any] = Future()
        try:
            self._unanswered.put(answer)
            with suppress(ConnectionError):  # the answer will say so
                self._channel.send((epoch, request))
        except BaseException:  # it would wait for the rest of the request for ever
            self._process.kill()
            raise
        return answer

    def _receive(self, pins: bool, gpu: int) -> None:
        state.gpu = gpu
        while (answer := self._unanswered.get()) is not None:
            answer.set_result(self._next_answer(pins))
            del answer  # or the batch would live until the next epoch

    def _next_answer(self, pins: bool) -> Any:
        try:
            try:
                batch = self._channel.receive()
            except ConnectionError:
                return Ended.WORKER
            return pinned(batch) if pins else batch
        except Exception as error:
            return Failure(error, f"the thread that receives from DataLoader worker {self._number}")

    def why_it_ended(self) -> RuntimeError:
        self._process.join(GRACE)
        code = self._process.exitcode
        how = f"with exit code {code}"
        if code is not None and code < 0:
            how = f"by signal {-code} ({signal.strsignal(-code)})"
        if code == -signal.SIGKILL:
            how += ", as happens when memory runs out"
        return RuntimeError(
            f"DataLoader worker {self._number} (pid {self._process.pid}) exited unexpectedly, {how}. "
            "With num_workers=0 the dataset runs in this process, where its fault is easier to see."
        )

    def dismiss(self) -> None:
        self._channel.hang_up()
        self._unanswered.put(None)

    def wait_for_end(self, deadline: float) -> None:
        self._process.join(max(deadline - time.monotonic(), 0))
        self._process.kill()
        self._process.join()
        # The garbage collector may have brought the receiver itself here.
        if self.receiver.is_alive() and self.receiver is not threading.current_thread():
            self.receiver.join(GRACE)
        self._channel.close()


def _stop(workers: list[Worker]) -> None:
    for worker in workers:
        worker.dismiss()
    deadline = time.monotonic() + GRACE
    while workers:
        workers.pop().wait_for_end(deadline)


class Pool:
    """An iterator over batches that workers load. With persistent workers, it serves every epoch.

    The workers are asked in turn at first. Then the one whose batch is taken gets the next request,
    so in order they keep their turns, and out of order the quickest does the most.
    """

    def __init__(self, fetcher: Fetcher, sampler: Any, seed: int, settings: Settings) -> None:
        if settings.prefetch_factor < 1:
            raise AssertionError("workers need a prefetch_factor of at least 1")
        self._fetcher, self._sampler, self._settings = fetcher, sampler, settings
        self._owner, self._epoch, self._workers = os.getpid(), 0, list[Worker]()
        # It runs when the pool goes, or at exit, and never in a forked child.
        self._stop = Finalize(self, _stop, (self._workers,), exitpriority=0)
        for number in range(settings.num_workers):
            info = WorkerInfo(number, settings.num_workers, seed + number, fetcher.dataset)
            self._workers.append(Worker(info, fetcher, settings))
        for worker in self._workers:  # only now, since a fork is safest with no other thread
            worker.receiver.start()

    def start_epoch(self) -> Pool:
        """What is still to come of the last one is thrown away as it arrives."""
        self._check_owner()
        self._epoch += 1
        self._requests = self._fetcher.requests(self._sampler)
        self._asked: dict[Future[Any], Worker] = {}  # oldest first
        for worker in self._workers * self._settings.prefetch_factor:
            self._ask(worker)
        return self

    def _check_owner(self) -> None:
        if os.getpid() != self._owner:
            raise RuntimeError("these workers belong to another process; make a DataLoader here")

    def _ask(self, worker: Worker) -> None:
        with suppress(StopIteration):
            self._asked[worker.ask(self._epoch, next(self._requests))] = worker

    def _next_ready(self) -> Future[Any]:
        wanted = [next(iter(self._asked))] if self._settings.in_order else list(self._asked)
        ready, _ = wait(wanted, self._settings.timeout or None, FIRST_COMPLETED)
        if not ready:
            raise RuntimeError(f"DataLoader timed out after {self._settings.timeout} seconds")
        return next(answer for answer in wanted if answer in ready)

    def __next__(self) -> Any:
        self._check_owner()
        while self._asked:
            ready = self._next_ready()
            worker, answer = self._asked[ready], ready.result()
            if answer is Ended.WORKER:  # it stays the next, so the epoch cannot seem complete
                raise worker.why_it_ended()
            if answer is not Ended.STREAM:
                self._ask(worker)
            del self._asked[ready]
            if isinstance(answer, Failure):
                raise answer.as_error()
            if answer is not Ended.STREAM:
                return answer
        if not self._settings.persistent_workers:
            self._stop()
        raise StopIteration

    def __iter__(self) -> Pool:
        return self

    def __len__(self) -> int:
        return self._fetcher.count(self._sampler)
