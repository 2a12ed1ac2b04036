"""What runs in a worker process: it answers each request with a batch, in the order of the requests."""

from __future__ import annotations

import enum
import os
import pickle
import random
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np

from ...core.state import recording_on
from ...ops.random import manual_seed
from ...runtime.cpu.threads import set_num_threads
from ._channel import Channel
from ._fetch import Fetcher

GRACE = 5.0  # seconds in which a worker that is no longer wanted may finish its batch


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any  # this process's copy


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """Which of a `DataLoader`'s workers this process is, or None if it is none."""
    return _info


class Ended(enum.Enum):
    """An answer that says that no batch will come."""

    STREAM = enum.auto()
    WORKER = enum.auto()


class _Verbatim(str):
    """A `KeyError` shows the `repr` of its message, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


class Failure:
    """An answer that stands for an exception, since a traceback cannot be pickled."""

    def __init__(self, error: Exception, where: str) -> None:
        self._kind = next(filter(_can_be_pickled, type(error).__mro__))
        lines = "".join(traceback.format_exception(error))
        self._message = f"Caught {type(error).__name__} in {where}.\nOriginal {lines}"

    def as_error(self) -> Exception:
        message = _Verbatim(self._message) if self._kind is KeyError else self._message
        with suppress(Exception):  # it may want other arguments
            if isinstance(error := self._kind(message), Exception):
                return error
        return RuntimeError(message)


def _can_be_pickled(kind: type) -> bool:
    try:
        return bool(pickle.dumps(kind))
    except (AttributeError, pickle.PicklingError):  # it was defined in a function
        return False


def work(
    end: socket.socket,
    info: WorkerInfo,
    fetcher: Fetcher,
    worker_init_fn: Callable[[int], None] | None,
) -> None:
    """The worker's whole life."""
    global _info
    _info = info
    # Ctrl-C reaches every process of the terminal, and it is for the parent to say what follows.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the parent's handler might save a checkpoint
    channel, requests = Channel(end), SimpleQueue[Any]()
    threading.Thread(target=_listen, args=(channel, requests), daemon=True).start()
    # The fork may have come in the middle of a compiled function.
    with recording_on(None), suppress(ConnectionError):
        set_num_threads(1)
        _seed(info)
        answer = _Answerer(fetcher, worker_init_fn, info.id)
        while (request := requests.get()) is not None:
            try:
                channel.send(answer(*request))
            except Exception as error:  # if the parent has hung up, this send fails too
                channel.send(Failure(error, answer.where))


def _listen(channel: Channel, requests: SimpleQueue[Any]) -> None:
    """Ends the process once the parent has hung up or died, even if the dataset is stuck."""
    try:
        while True:
            requests.put(channel.receive())
    except ConnectionError:
        pass
    except Exception:
        traceback.print_exc()
    requests.put(None)
    time.sleep(GRACE)
    os._exit(1)


def _seed(info: WorkerInfo) -> None:
    """Seed the worker's generators.

    As in PyTorch, NumPy's seed is mixed: with `random`'s own it would give `random`'s numbers.
    """
    random.seed(info.seed)
    manual_seed(info.seed)
    high, low = divmod(info.seed - info.id, 2**32)
    np.random.seed(np.random.SeedSequence([info.id, low, high, 0]).generate_state(4))


class _Answerer:
    def __init__(
        self, fetcher: Fetcher, worker_init_fn: Callable[[int], None] | None, number: int
    ) -> None:
        self.where = f"DataLoader worker process {number}"
        self._fetcher, self._epoch = fetcher, -1
        self._failure: Failure | None = None
        try:
            if worker_init_fn is not None:
                worker_init_fn(number)
        except Exception as error:
            self._failure = Failure(error, self.where)

    def __call__(self, epoch: int, request: object) -> Any:
        if self._failure is not None:
            return self._failure
        if epoch != self._epoch:
            self._load, self._epoch = self._fetcher.start_epoch(), epoch
        try:
            return self._load(request)
        except StopIteration:
            if self._fetcher.is_stream:
                return Ended.STREAM
            raise
