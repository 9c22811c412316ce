"""Turns a function that reports through a callback into a generator."""

import contextvars
import sys
import threading
from collections.abc import Callable, Generator
from queue import SimpleQueue
from typing import Any, TypeVar

R = TypeVar("R")

_YIELD, _RETURN, _RAISE = range(3)


def iterate(function: Callable[..., R], /, *args: Any, **kwargs: Any) -> Generator[Any, Any, R]:
    """Call `function(*args, callback=..., **kwargs)`, and yield each value that it passes to the callback.

    The function starts at the first `next`, in a thread, and runs only while the generator waits for it. `send`
    sets what the callback returns, and `throw` makes it raise. Closing or dropping the generator raises
    `GeneratorExit` from the callback and waits for the function to end. Its return value is the generator's.
    """
    if "callback" in kwargs:
        raise TypeError("iterate() supplies the callback itself.")
    return _drive(lambda callback: function(*args, callback=callback, **kwargs))


def _drive(function: Callable[[Callable[[Any], Any]], R]) -> Generator[Any, Any, R]:
    # The thread holds these queues but never the generator, which is what lets a dropped one be closed.
    outward: SimpleQueue[tuple[int, Any]] = SimpleQueue()
    inward: SimpleQueue[tuple[int, Any]] = SimpleQueue()
    turn, closed = threading.Lock(), threading.Event()
    told = False  # whether the function's own thread has been given GeneratorExit
    ignored = RuntimeError("The function ignored GeneratorExit and called back again.")

    def callback(value: Any = None) -> Any:
        nonlocal told
        own = threading.current_thread() is thread
        with turn:  # the function may report from several threads
            if own and told:
                outward.put((_RAISE, ignored))
            if not closed.is_set():
                outward.put((_YIELD, value))
                kind, reply = inward.get()
            if closed.is_set():
                told |= own
                raise GeneratorExit
        if kind == _RAISE:
            raise reply
        return reply

    def run() -> None:
        try:
            outward.put((_RETURN, function(callback)))
        except BaseException as error:
            outward.put((_RAISE, error))

    thread = threading.Thread(target=contextvars.copy_context().run, args=[run], name="iterate", daemon=True)
    thread.start()
    try:
        kind, value = outward.get()
        while kind == _YIELD:
            try:
                reply = _RETURN, (yield value)
            except GeneratorExit:
                break
            except BaseException as error:
                reply = _RAISE, error
            inward.put(reply)
            kind, value = outward.get()
    finally:  # also when Ctrl-C interrupts a wait
        closed.set()
        inward.put((_RETURN, None))
    if threading.current_thread() is not thread and not sys.is_finalizing():
        while kind == _YIELD:
            kind, value = outward.get()
        thread.join(1 if value is ignored else None)
    if kind == _RAISE:
        raise value
    result: R = value
    return result
