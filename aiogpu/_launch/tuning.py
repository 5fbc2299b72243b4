"""Tunes a launch in its turn, so that the trials see the inputs that the launch itself will.

Tuning is an operation of its own, queued just before the launch. It reads the launch's arrays and
borrows a stream. A cancel of the launch does not reach it, so later work cannot overwrite those
arrays under a trial. It is held until the alternatives are compiled, which needs no stream.
"""

import functools
from collections.abc import Callable

from aiogpu._engine.admission import Admission
from aiogpu._engine.engine import Engine
from aiogpu._engine.held import Held
from aiogpu._errors import DependencyError
from aiogpu._loops.loop import listen
from aiogpu._program.module import BoundKernel
from aiogpu._providers.provider import Untuned
from aiogpu._pump import Mode, Work, WorkKind
from aiogpu._work.binding import Uses


class Tuning:
    def __init__(self, engine: Engine, admission: Admission, untuned: Untuned, uses: Uses) -> None:
        """Queue the operation. `uses` is what the launch may reach."""
        self._engine, self._untuned = engine, untuned
        work = Work(f"tune({untuned.name})")
        work.kind = WorkKind.BORROW
        for address, nbytes, *_ in uses.accesses:
            work.access(address, nbytes, Mode.READ)
        # One at a time, so that a crowd of first launches takes one stream and tunes once.
        work.order_on(untuned.tuner, Mode.OVERWRITE)
        self._future = engine.submit(
            admission, work, uses.keep, uses.external, held=True, internal=True
        )

    def deliver_to(self, launch: Held, then: Callable[[BoundKernel], None]) -> None:
        """Call `then` with what the held launch should run, or else fail that launch."""
        engine, untuned, future = self._engine, self._untuned, self._future
        tuning = engine.held(future)

        def cancelled() -> bool:
            return launch.unwanted

        def on_grant(stream: int) -> None:
            if (tuned := untuned.tuned()) is not None or launch.unwanted:
                return tuning.proceed(tuned)
            tune = functools.partial(untuned.tune, engine.device, stream, cancelled)
            tuning.in_worker(engine.loaders, tune, tuning.proceed)

        def on_settled() -> None:
            if future.cancelled() or isinstance(error := future.exception(), DependencyError):
                # The launch will not run either. But until it is bound it counts as writing its
                # inputs too, and would take their other readers down with it.
                then(untuned.untried())
            elif error is not None:
                launch.fail(error)
            else:
                then(future.result())

        tuning.on_grant(on_grant)
        listen(tuning.ticket, lambda _: launch.run(on_settled))
        compile_all = functools.partial(untuned.compile, engine.device, cancelled)
        tuning.in_worker(engine.loaders, compile_all, tuning.proceed, key=untuned.tuner)
