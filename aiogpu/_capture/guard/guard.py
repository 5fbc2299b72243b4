"""Tells a user's changes to a function's state from those that the function makes itself."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from aiogpu._capture.guard.changes import Change, are_equal, changes_of, is_mutable, is_setting
from aiogpu._capture.guard.profile import Profile, package_of
from aiogpu._capture.guard.state import Arrays, Kind, Reach, Reached, State
from aiogpu._capture.guard.turns import keep_moves_from
from aiogpu._engine.captures import WeakMembers
from aiogpu._fair_lock import FairLock
from aiogpu._pump import ABSENT, Sentry
from aiogpu._work.arrays import loaded

T = TypeVar("T")

_GROWS_BY_ITSELF = re.compile("cache|regist", re.IGNORECASE)
_guards: "WeakMembers[Guard]" = WeakMembers()


class Guard:
    """A *change* makes the recordings stale. A *write* into a tensor spoils only pending calls.

    Any thread may look, but only the one that may call the function may learn or follow.
    """

    def __init__(self, function: object, device: Arrays) -> None:
        self.sentry = Sentry(self._judge_all)
        self.changes = self.writes = 0
        self.cause = ""
        """The path of the latest change or write."""
        self.written_at = self.replaced_at = 0
        """The sentry's stamp after the latest write, and after more than a setting last changed."""
        self.stamp_on_loop = 0
        """The sentry's stamp when the loop last looked, and so was not halfway through a change."""
        self.refills = self.refilled_at = 0
        """Writes by a plain call that the tests did not show. They spoil only pending replays."""
        self.carried = ""
        """The path at which each call leaves a new array for the next, if there is one."""
        self.written: set[int] = set()
        """The addresses of the tensors that each call writes."""
        self.replaced: dict[str, object] = {}
        """By path, what the user has put in place of other objects."""
        self.is_serving = False
        """While the function is called for a request."""
        self.on_change: Callable[[], None] = lambda: None
        self.calls = FairLock()
        """The function need not be safe for threads, and a recording runs beside plain calls."""
        self._function, self._device = function, device
        self._lock = threading.RLock()
        self._profile = Profile()
        self._state: State | None = None
        self._is_outdated = True
        self._has_unwatched = False
        """Whether the user has put objects into the state since the last walk."""
        self._walking = threading.RLock()
        self._own_calls: list[object] = []
        """The arguments of each call in progress."""
        self._own_changes: list[Change] | None = None
        """Collected only while `learn` tests the function."""
        self._own_paths: set[str] = set()
        """What every call changes, such as a counter."""
        self._written_paths: set[str] | None = None
        """The tensors that every call writes. None until that has been tested."""
        self._switches: dict[str, tuple[object, object]] = {}
        self._is_alone = False
        self._is_steady: dict[int, bool] = {}
        """By the thread whose calls are profiled."""
        _guards.add(self)
        keep_moves_from(self)

    @property
    def arrays(self) -> list[Reached]:
        """The device arrays and tensors that the function reached when it was last followed."""
        return self._state.arrays if self._state else []

    @property
    def memory(self) -> object:
        """Keeps the memory of `arrays` alive, but not the tensors, which may lead anywhere."""
        return self._state and self._state.memory

    @property
    def has_own_kernels(self) -> bool:
        """Whether it launches kernels that are no array library's, which may do anything."""
        is_raw = self._state is not None and self._state.has_raw_kernels
        return is_raw or self.has_run("triton") or self.has_run("numba")

    @property
    def has_learned(self) -> bool:
        return self._written_paths is not None

    def arrays_behind(self, values: dict[str, object]) -> list[Reached]:
        """All that a call might reach through these values."""
        return State(Profile(), self._device, set()).add_values(values).arrays

    def has_run(self, package: str) -> bool:
        scopes = (scope for _, scope, _ in self._profile.steady.values())
        return any(package_of(each.get("__name__")) == package for each in scopes)

    def depends_on(self, things: list[object]) -> bool:
        state = self._state
        return state is not None and not state.holders.keys().isdisjoint(map(id, things))

    def look(self) -> int:
        """Returns `changes`, as of now."""
        self.sentry.look(True)
        return self.changes

    def learn(self, call: Callable[[], object]) -> None:
        """Makes three equal calls of the function: to warm it, to follow it and to test it."""
        self._profiled(call, is_steady=False)
        self._own_paths, self._is_outdated = set(), True
        self.follow(call)
        changes = self._own_changes = []
        writes = self.writes
        try:
            call()
        finally:
            self._own_changes = None
        written = {each.place.path for each in changes if each.subject.kind is Kind.TENSOR}
        if self._written_paths is None or self.writes == writes:  # or else they are being loaded
            self._written_paths = {*written, *(self._written_paths or ())}
            self.written = {
                each.array.data_ptr()
                for each in self.arrays
                if each.path in self._written_paths and hasattr(each.array, "data_ptr")
            }
        self.carried = ""
        for change in changes:
            if change.subject.kind is not Kind.TENSOR:
                self.carried = change.place.path if self._is_carried(change) else self.carried
                grows = change.subject.kind is Kind.ITEMS or change.old is ABSENT
                is_whole = grows and change.subject.kind is not Kind.NAMES
                self._own_paths.add((change.subject.place if is_whole else change.place).path)
                self._is_outdated = True
        if self._is_outdated:
            self._walk()

    def note_written(self, arrays: list[Reached]) -> None:
        """Calls were seen to write these, though the code may not show it, as with `out=`."""
        self._written_paths = {*(self._written_paths or ()), *(each.path for each in arrays)}

    def follow(self, call: Callable[[], T]) -> T:
        """Makes a call that is warm, and extends the guard to all that this call depends on."""
        known = len(self._profile.steady)
        result = self._profiled(call, is_steady=True)
        if len(self._profile.steady) > known or self._is_outdated:
            with self._walking:
                self._profile.gather()
                self._walk()
        return result

    def watch_replacements(self) -> None:
        """Before a call for a request, which a write into a new tensor would spoil unseen."""
        with self._walking:
            self.look()
            if self._has_unwatched and self._state is not None:
                self._walk()

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Every call of the function goes through this."""
        given = [args, kwargs]
        with self._lock:
            self.look()
            self._own_calls.append(given)
        try:
            if (is_steady := self._is_steady.get(threading.get_ident())) is None:
                return function(*args, **kwargs)
            call = functools.partial(function, *args, **kwargs)
            return self._profile.call(call, is_steady=is_steady)
        finally:
            with self._lock:
                self.look()
                self._own_calls = [each for each in self._own_calls if each is not given]
                while self._switches and not self._own_calls:
                    path, (old, new) = self._switches.popitem()
                    if old != new:
                        self._count_change(path, is_setting=True)

    @contextlib.contextmanager
    def between_calls(self) -> Iterator[None]:
        """For work that no call overlaps, so that what it changes spoils none."""
        self.look()
        self._is_alone = True
        try:
            yield
        finally:
            self.look()
            self._is_alone = False

    def forget(self) -> None:
        """Lets go of all the state."""
        with self._lock:
            self._state = self.sentry.watch = None

    def _profiled(self, call: Callable[[], T], *, is_steady: bool) -> T:
        self._is_steady[threading.get_ident()] = is_steady
        try:
            return call()
        finally:
            del self._is_steady[threading.get_ident()]

    def _walk(self) -> None:
        with self._walking:
            self._is_outdated = self._has_unwatched = False
            state = State(self._profile, self._device, self._own_paths).add_function(self._function)
            with self._lock:
                self.look()  # so that no change falls between the two
                self._state, self.sentry.watch = state, state.watch

    def _judge_all(self) -> None:
        with self._lock:
            while (state := self._state) is not None and (found := state.watch.changes):
                index, old, new = found[0]
                try:
                    for change in changes_of(state.subjects[index], old, new):
                        self._judge(change)
                finally:
                    del found[0]  # only now, so that other threads wait for the verdict

    def _judge(self, change: Change) -> None:
        subject, place, old, new, _ = change
        if subject.kind is Kind.SWITCH and self._own_calls:
            # The function may have set it for a while, as `sdpa_kernel` does.
            self._switches[place.path] = self._switches.get(place.path, (old, new))[0], new
        elif subject.kind is Kind.TENSOR and old[:-1] == new[:-1]:
            if old.version != new.version and place.path not in (self._written_paths or ()):
                self._judge_write(change)
        elif place.path in self._own_paths or (are_equal(old, new) and not is_mutable(new)):
            pass
        elif self._is_own(change):
            self._is_outdated |= not is_setting(new)
            self._note_own(change)
        else:
            if subject.kind is Kind.TENSOR and self._state is not None:
                self.replaced[place.path] = self._state.holders.get(subject.owner)
            elif not is_setting(new):
                self.replaced[place.path] = new
            self._count_change(place.path, is_setting=is_setting(old) and is_setting(new))

    def _judge_write(self, change: Change) -> None:
        # Nobody loads weights into a model while it is first captured.
        is_first_test = self._own_changes is not None and self._written_paths is None
        others = (each for each in _guards if each is not self)
        if not is_first_test and any(change.new.address in each.written for each in others):
            return  # the calls of both functions are ordered by that memory
        may_be_own = not change.new.is_parameter and self._profile.changes(change.place.name)
        if self._own_calls and (is_first_test or may_be_own):
            if self.is_serving:  # as when it refills a table for a new size, which graphs read
                self._count_change(change.place.path, is_setting=True)
                self.refills, self.refilled_at = self.refills + 1, self.sentry.stamp
            return self._note_own(change)
        self.cause = change.place.path
        self.writes += 1
        if not self._is_alone:
            self.written_at = self.sentry.stamp = self.sentry.stamp + 1

    def _note_own(self, change: Change) -> None:
        if self._own_changes is not None:
            self._own_changes.append(change)

    def _count_change(self, path: str, *, is_setting: bool) -> None:
        self.cause, self.sentry.is_stale = path, True
        self.changes += 1
        self.on_change()
        if not is_setting:
            self._is_outdated = self._has_unwatched = True
        if not self._is_alone:
            self.sentry.stamp += 1
            self.replaced_at = self.replaced_at if is_setting else self.sentry.stamp

    def _is_own(self, change: Change) -> bool:
        """Another thread may act during a call, so the function's code must also show the cause."""
        subject, place, old, new, key = change
        profile, name, has_arrays = self._profile, place.name, self._shapes([old, new])
        if subject.kind is Kind.DICT and old is ABSENT:  # an entry that no recording has used
            return bool(_GROWS_BY_ITSELF.search(name)) or profile.changes(name)
        if subject.kind is Kind.TENSOR:
            return False
        if place.reach is Reach.WHOLE and not self._own_calls:  # compiled code shows no names
            return False
        if not profile.changes(name):
            return bool(self._own_calls and has_arrays) and profile.sets_attributes_of(
                subject.owner
            )
        if type(new) in (int, float) and not profile.uses(name):  # a number that it only updates
            return True
        if not self._own_calls or type(new) is bool:
            return False
        if has_arrays or old is ABSENT or new is ABSENT or subject.kind is Kind.VALUE:
            return True
        name = key if isinstance(key, str) else name
        if type(new) is int and any(new in shape for shape in self._shapes(self._own_calls)):
            return profile.changes(name)  # the size for which it has made a table
        return profile.computes(name) or (profile.changes(name) and not profile.carries(name))

    def _is_carried(self, change: Change) -> bool:
        old, new, name = self._shapes(change.old), self._shapes(change.new), change.place.name
        return bool(new) and (
            self._profile.carries(name, exactly=True)
            or (old != new and self._profile.uses(name, exactly=True))
        )

    def _shapes(self, value: Any, depth: int = 6) -> list[tuple[int, ...]]:
        """Of the arrays in a value."""
        if isinstance(value, tuple | list | dict) and depth:
            items = list(value.values() if isinstance(value, dict) else value)
            return [shape for each in items for shape in self._shapes(each, depth - 1)]
        is_array = isinstance(value, (self._device.array_type, loaded("torch", "Tensor")))
        return [tuple(value.shape)] if is_array else []
