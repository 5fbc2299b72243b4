import enum
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Literal

from aiogpu._program.function import Function

OVERFLOWS_TO_GROW: int
BATCHES_PER_REPLICA: int
CALL_STREAM: int
STAGING_BYTES: int
LARGEST_SNAPSHOT: int
SNAPSHOT_BUDGET: int
current_tag: ContextVar[Tag | None]

_Triple = tuple[int, int, int]
_External = tuple[tuple[int, bool, object], ...]
_State = Literal["queued", "running", "finished", "dropped", "failed"]
_Durations = tuple[int, float, int, int]
_Rows = list[tuple[str, int, int, int, _Durations, _Durations, _Durations]]

class Mode(enum.Enum):
    READ = 0
    UPDATE = 1
    OVERWRITE = 2
    ATOMIC = 3
    STORE = 4
    ORDER = 5

class WorkKind(enum.Enum):
    COMMANDS = 0
    BORROW = 1
    LEASE = 2
    SIGNAL = 3
    CALL = 4

class IssueMode(enum.Enum):
    SLICED = 0
    WHOLE = 1
    PARALLEL = 2
    SPREAD = 3

class Sharing(enum.Enum):
    COPIED = 0
    LENT = 1
    EXCLUSIVE = 2

class Direction(enum.Enum):
    TO_DEVICE = 0
    TO_HOST = 1

class ParameterKind(enum.Enum):
    ARRAY = 0
    SIGNED = 1
    UNSIGNED = 2
    FLOAT = 3
    BOOL = 4
    OTHER = 5

class Cause(enum.Enum):
    NONE = 0
    REFUSED = 1
    CLIENT = 2
    DEPENDENCY_FAILED = 3
    DEPENDENCY_DROPPED = 4
    UNWRITTEN = 5
    HOST_ARRAY_CHANGED = 6
    BAD_VALUE = 7
    STEP_LOST = 8
    FAULT = 9
    CLOSED = 10

class Verdict(enum.Enum):
    PROCEED = 0
    DROP = 1
    FAIL = 2

class Streams: ...

def register_bind(method: object, bound_type: type, types: set[type], /) -> None:
    """Have native code answer the usual calls of `Kernel.bind`."""

def bind_as_is(*fields: object) -> Any:
    """A `BoundKernel`, or None if a value or a dimension has none of the registered types."""

def fingerprint(
    names: tuple[str, ...], passed: frozenset[str], args: object, /
) -> tuple[bytes | None, dict[str, Any]] | None:
    """A mark that only arguments which Triton treats alike share, and a new dict of them by name.

    Those not in `passed` must be the very same. Unusual values give no mark. The result is None
    unless `args` is a dict, or a tuple that is no longer than `names`.
    """

def register_arg(arg_type: type, /) -> None:
    """Have native code make and read the usual instances of `Arg`."""

class Device:
    @staticmethod
    def cuda(ordinal: int, /) -> Device: ...
    @staticmethod
    def cpu(reversed_threads: bool, /) -> Device: ...
    def reserve(self, lanes: int, /) -> Streams: ...
    def describe(self, status: int, /) -> str: ...
    @property
    def call_stream(self) -> int: ...
    def forget_kernels(self) -> None: ...
    def enter_thread(self) -> None: ...
    def precede_default_stream(self, stream: int) -> None: ...
    @property
    def pinned_bytes(self) -> int: ...

class Plan:
    def __init__(
        self,
        *,
        name: str,
        handle: int,
        layouts: Sequence[
            tuple[ParameterKind, int, int, tuple[object, int, int], int, int, Mode, bool]
        ],
        offsets: Sequence[int],
        token_offsets: Sequence[int],
        parameter_bytes: int,
        limits: tuple[int, int, int, _Triple, _Triple],
        function: Function,
        device_array_type: type,
        host_array_type: type,
        ordinal: int,
        module_address: int,
        state_address: int,
    ) -> None: ...
    @property
    def function(self) -> Function: ...
    def geometry(
        self, size: _Triple | None, grid: _Triple | None, block: _Triple | None, shared: int
    ) -> tuple[_Triple, _Triple] | None: ...

class Work:
    kind: WorkKind
    issue_mode: IssueMode
    code: int
    def __init__(self, label: str, /) -> None: ...
    @property
    def scratch_to_allocate(self) -> int: ...
    def access(self, address: int, nbytes: int, mode: Mode, tensor: object = None, /) -> None:
        """Autograd is told if the work writes this `tensor`, unless the work is a call."""
    def order_on(self, stand_in: object, mode: Mode, /) -> None:
        """Order the work as if it accessed this object, which must outlive it."""
    def launch(
        self, plan: Plan, grid: _Triple, block: _Triple, shared: int, values: list[int | bytes], /
    ) -> None: ...
    def bind_all(self, device_key: str, launches: tuple[Any, ...], /) -> list[Plan] | None: ...
    def transfer(
        self,
        direction: Direction,
        host: int,
        nbytes: int,
        run: int,
        axes: Sequence[tuple[int, int]],
        swap: int,
        device: int,
        pinned: bool,
        sharing: Sharing,
        /,
    ) -> None: ...
    def reserve_scratch(self, nbytes: int, /) -> int: ...
    def copy(self, target: int, source: int, nbytes: int, /) -> None: ...
    def copy_rows(
        self,
        target: int,
        source: int,
        width: int,
        rows: int,
        target_pitch: int,
        source_pitch: int,
        /,
    ) -> None: ...
    def fill(self, target: int, value: int, width: int, count: int, /) -> None: ...
    def prefetch(self, address: int, nbytes: int, to_host: bool, /) -> None: ...
    def signal(self, stream: int, /) -> None: ...
    def allocates(self, address: int, nbytes: int, /) -> Callable[[], None]:
        """Returns what to call when the new array is freed."""
    def read_by_value(self, address: int, nbytes: int, /) -> None: ...
    def set_request(self, bucket: Bucket, rows: int, cells: int, extents: list[int], /) -> None: ...
    def extend(self, other: Work, /) -> None: ...
    def drop_repeated_accesses(self) -> None: ...
    def run_side_by_side(self) -> None: ...

class Tag:
    def __init__(self, name: str, /) -> None: ...
    @property
    def name(self) -> str: ...

class Ticket:
    keep: Any
    plan: Any
    result: Any
    error: BaseException | None
    on_grant: Callable[[int], None] | None
    listeners: list[Callable[[Ticket], None]] | None
    internal: bool
    repeats: int
    future: Any
    build_result: Callable[[Any], object] | None
    def cancel(self) -> None: ...
    def lose_step(self) -> None: ...
    def uncount(self) -> None: ...
    @property
    def id(self) -> int: ...
    @property
    def label(self) -> str: ...
    @property
    def tag(self) -> str: ...
    @property
    def state(self) -> _State: ...
    @property
    def progress(self) -> tuple[_State, int, int, int, int, int]: ...
    @property
    def granted(self) -> bool: ...
    @property
    def reaped(self) -> bool: ...
    @property
    def cause(self) -> Cause: ...
    @property
    def status(self) -> int: ...
    @property
    def culprit(self) -> str: ...
    @property
    def incomplete(self) -> bool: ...
    @property
    def cancel_requested(self) -> bool: ...

class PendingWork:
    watched: bool
    def tickets(self) -> list[Ticket]: ...
    def __contains__(self, ticket: Ticket, /) -> bool: ...
    @property
    def count(self) -> int: ...
    @property
    def oldest_id(self) -> int: ...
    @property
    def newest_id(self) -> int: ...

class Collector:
    def on_wake(self) -> None: ...
    def collect(self) -> None: ...
    @property
    def descriptor(self) -> int: ...

class Spinner:
    def enable(
        self,
        running_loop: Callable[[], object],
        schedule_turn: Callable[[], object],
        ready_callbacks: Callable[[], int],
        for_await: Callable[[Ticket], bool] | None,
        /,
    ) -> None: ...
    def each_turn(self) -> None: ...
    def spin_in_await(self, ticket: Ticket, /) -> bool: ...

class Reports:
    def fault(self) -> tuple[int, list[str]] | None: ...
    def count_states(self) -> _Triple: ...
    def lane_counters(self, reset: bool, /) -> list[tuple[int, bool, bool, int, int]]: ...
    def counters(self, reset: bool, /) -> tuple[_Rows, _Rows, int, int, int]: ...
    def trace(self) -> list[tuple[int, str, str, int, int, int, int, int, int]]: ...
    @property
    def wakes(self) -> int: ...

def await_natively(future_type: type, /) -> None: ...
def launch_method(wrapped: Callable[..., Any], kernel_type: type, /) -> Callable[..., Any]: ...

class Frontend:
    fast_path: bool
    def __init__(
        self,
        *,
        max_streams: int,
        max_pending: int,
        cores: int,
        timed: bool,
        watchdog: int,
        trace_capacity: int,
        serial: bool,
        always_spin: bool,
        new_future: Callable[[], object],
        running_loop: Callable[[], object],
        on_collected: Callable[[list[tuple[str, Ticket, Any]], list[object], bool], None],
        runs_callbacks: bool,
    ) -> None: ...
    def start(
        self,
        streams: Streams,
        device_key: str,
        caller_streams: Callable[[], _External],
        resident_threads: int,
        /,
    ) -> None: ...
    def replay(self, work: Work, keep: object, result: object, priority: object, /) -> Any: ...
    def launch(
        self,
        kernel: object,
        args: object,
        size: object,
        grid: object,
        block: object,
        shared: object,
        priority: object,
        /,
    ) -> Any: ...
    def submit(
        self,
        work: Work,
        keep: object,
        priority: int,
        needs: list[Ticket],
        external: _External,
        held: bool,
        lease: Ticket | None,
        /,
    ) -> Any: ...
    def expect_launches(self, count: int, /) -> None: ...
    def amend(self, ticket: Ticket, work: Work, /) -> None: ...
    def reorder(self) -> None: ...
    def resume(
        self, ticket: Ticket, verdict: Verdict, scratch: int, external: _External, /
    ) -> None: ...
    def pause(self) -> None: ...
    def unpause(self) -> None: ...
    def has_paused(self) -> bool: ...
    def free_snapshots(self) -> None: ...
    def check_health(self) -> bool: ...
    def stop(self) -> None: ...
    def join(self, timeout: int, /) -> bool: ...
    def detach(self) -> None: ...
    @property
    def inherited(self) -> bool: ...
    @property
    def pending(self) -> PendingWork: ...
    @property
    def collector(self) -> Collector: ...
    @property
    def spinner(self) -> Spinner: ...
    @property
    def reports(self) -> Reports: ...

_Layouts = Sequence[tuple[Sequence[int], int, bool]]

class BatchQueue:
    def __init__(self, label: str, replicas: int, sentry: Sentry, /) -> None:
        """`sentry` is borrowed, and must live for as long as requests are submitted."""
    def set_scratch(self, frontend: Frontend, ranges: list[tuple[int, int]], /) -> None: ...
    def outdate(self) -> None:
        """Sends the requests that become free to run to the fallbacks of today's buckets."""

class SlotHandle:
    _is_open: bool
    def __init__(
        self, index: int, table: int, rows: list[tuple[int, int]], progress: int, /
    ) -> None: ...
    def _add_to(self, work: Work, /) -> None: ...
    @property
    def index(self) -> int: ...
    @property
    def _table(self) -> int: ...

class ReadSet:
    def assign(self, frontend: Frontend, ranges: list[tuple[int, int]], /) -> None: ...
    @property
    def stand_in(self) -> int: ...

ABSENT: object

class TensorLayout:
    def __init__(self, *offsets: int) -> None: ...

class Watch:
    """See python/guard.hpp, also for `Sentry`."""
    @property
    def changes(self) -> list[tuple[int, Any, Any]]: ...
    def add_dict(self, scope: dict[Any, Any], keys: tuple[str, ...] | None, /) -> list[Any]: ...
    def add_items(self, list_or_cell: object, /) -> list[Any]: ...
    def add_reading(self, read: Callable[[], object], /) -> Any: ...
    def add_tensor(
        self, tensor: object, read: Callable[[Any], object], layout: TensorLayout, /
    ) -> Any: ...

class Sentry:
    watch: Watch | None
    on_outdated: Callable[..., object]
    is_stale: bool
    keeps_state: bool
    stamp: int
    def __init__(self, judge: Callable[[], None], /) -> None: ...
    def look(self, thorough: bool, /) -> None: ...
    def holds(self, thorough: bool, /) -> bool: ...

def call_profiled(call: Callable[[], object], ran: dict[int, Any], is_first: bool, /) -> object: ...

class Bucket:
    def __init__(
        self, queue: BatchQueue, max_rows: int, cells: int, totals: tuple[int, ...], /
    ) -> None:
        """With `totals` it is packed, and each replica has a graph for each of them."""
    def set_graphs(
        self, inputs: _Layouts, outputs: _Layouts, fallback: Bucket, runs_ahead: bool, /
    ) -> None: ...
    def add_replica(
        self,
        graphs: list[tuple[int, int, list[int], list[int]]],
        pinned: list[int],
        staging: list[int],
        fault_counter: int,
        /,
    ) -> None: ...
    def allow_replica(self, may: bool, /) -> None:
        """While it may get another, the binder declines its calls whenever it wants one."""
    def take_crowding(self) -> bool:
        """Whether it wants another replica. If so, the count starts again."""
    def take_overflows(self) -> int: ...
    @property
    def max_rows(self) -> int: ...
    @property
    def last_used(self) -> int: ...

class EagerBatch:
    @property
    def requests(self) -> list[tuple[Any, int, list[int], bool]]:
        """The route of each, its rows, its extents, and whether any argument is on the device."""
    def upload(
        self, first: int, count: int, rows: int, layouts: _Layouts, inputs: list[int], host: int, /
    ) -> None:
        """Pack some requests into arrays of `rows` rows, by way of host memory of their size."""
    def settle(self, index: int, outcome: object, failed: bool, whole_until: int, /) -> None: ...
    def end(self) -> None: ...

class RequestBinder:
    def _configure(
        self,
        frontend: Frontend,
        tree: object,
        axes: list[tuple[tuple[int, ...], bool]],
        joins: bool,
        array_types: tuple[type, type, int],
        allocate: Callable[[int, bool], object],
        current_stream: Callable[[], object],
        on_grant: Callable[[int], None],
        /,
    ) -> None:
        """A node of `tree` is None for a constant, (type, keys, children) for a container, and
        (element, scalar type, axes, is_value, table) for an array. An axis is (sizes, is_ragged).
        `allocate` is told whether several results are to share the block.
        """
    def _add_route(
        self,
        key: list[int],
        constants: tuple[object, ...],
        route: object,
        work: Work,
        outputs: list[Any],
        build: Callable[[Any], object] | None,
        build_on_device: Callable[[Any], object] | None,
        may_grow: bool,
        /,
    ) -> None:
        """An output is (dtype, item size, extents). The builders get a tuple of
        them. With no `build` the only one is the result, and with neither there are none.
        """
    def _clear(self) -> None: ...
    def _clear_routes(self) -> None: ...

def begin_batch(frontend: Frontend, queue: BatchQueue, /) -> EagerBatch | None: ...
def batch_counters(
    frontend: Frontend, queue: BatchQueue, reset: bool, /
) -> tuple[dict[int, int], int, int, _Durations, int]:
    """Batches by their rows, cells used and computed, waits, and queued requests."""

def begin_call(call: Ticket) -> bool: ...
def end_call(call: Ticket, failed: bool) -> None: ...
def is_cuda_fault(status: int) -> bool: ...
