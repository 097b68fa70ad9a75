"""The `Op` interface: a verb checks its options when it is called, and later plans its steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...errors import SettingsError
from ...frames import PictureFormat
from ...models.loaded import LoadedModel
from ...models.preprocess import whole_pixels
from ...models.settings import ModelSpec, Settings
from ...sinks.base import Options, SourceSink
from ...sinks.history import CameraHistory
from ...stats import Drawing
from ...util.options import not_default, parse_options
from ..batch import FrameBatch, ObjectFilter, Request
from ..selector import FrameSelector

# These change how fast results come, and the results by rounding at most.
_SPEED_SETTINGS = (
    "device engine batch_size batch_timeout_seconds precision compile check_engine".split()
)


@dataclass(frozen=True)
class Roi:
    """A box in fractions of the frame, perhaps cut into tiles, or behind a `motion` node."""

    box: tuple[float, ...] = (0, 0, 1, 1)
    tiles: Callable[[NDArray[Any]], NDArray[Any]] | None = None
    gate: int | None = None

    def regions(self, format: PictureFormat) -> NDArray[Any]:
        box = np.array(self.box) * ([format.width, format.height] * 2)
        return whole_pixels(self.tiles(box) if self.tiles else box[None], format)


# What a verb is called on, and what it gives to the next.
Target = Roi | ObjectFilter


class Step(ABC):
    """What a node does to each batch of its source. It gets them in order, on one thread at a time.

    Attributes:
        needs_pictures: Otherwise the frames may have been freed by the time that it runs.
        is_stateless: It remembers nothing, so a checkpoint need not hold it up.
        shares_state: With other such steps, so a batch goes through them all before the next comes.
        can_mux: It can serve the frames of many sources in one call. See Note [Muxing].
    """

    needs_pictures = is_stateless = shares_state = False

    @abstractmethod
    def __call__(self, batch: FrameBatch) -> bool | None:
        """True means that it waits for a model, and must be called again."""

    @property
    def can_mux(self) -> bool:
        return False


class ModelStep(Step):
    """A step whose frames or crops go to a model, which is made ready for them beforehand."""

    model: LoadedModel

    @abstractmethod
    def input_size(self, format: PictureFormat) -> tuple[int, int]: ...


class State(Protocol):
    """What a node remembers. It outlasts a change of graph, and is saved in checkpoints."""

    def to_data(self) -> Any:
        """Plain data, as `save_state` takes."""

    def restore(self, data: Any, /) -> None: ...


class DictState:
    """The `State` of a step that needs only a dict of plain data."""

    def __init__(self) -> None:
        self.values: dict[Any, Any] = {}

    def to_data(self) -> dict[Any, Any]:
        return self.values

    def restore(self, data: dict[Any, Any]) -> None:
        self.values.update(data)


AnyState = TypeVar("AnyState", bound=State)
AnyStep = TypeVar("AnyStep", bound=Step)
# By kind, which is stored, and by the identity of the node.
States = dict[tuple[str, Hashable], Any]


@dataclass(eq=False)
class Planner:
    """What the nodes of one source's graph are planned with, each in its turn.

    Attributes:
        submit: By device, queues a request for a model.
        history: From where a live source's new trackers and counters go on.
        inherited: The states of the plan before. Nodes that are the same take theirs over.
        trackers: How many the source has had.
        is_sampled: Frames are chosen by time, so their numbers have gaps.
        default_size: Give each model its default input size, whatever the shape of the frame.
        node: The position of the node in hand.
        identity: What must be the same in a later plan for that node's state to carry on. The next
            verb starts from it, so an op that changes which objects there are must `distinguish`.
        detectors: For each node that finds objects, its model's name, made distinct.
        listed_trackers: The `track` nodes for whose live tracks a later node remembers something.
        unwritten: The nodes whose objects are left out of the results.
        has_own_events: Some node may emit events of any type.
        drawn_on: The node whose objects `drawn` counts.
        outputs: For each sink that the graph uses, the options of its nodes.
    """

    models: Mapping[ModelSpec, LoadedModel]
    submit: Mapping[str, Callable[[Request], None]]
    history: CameraHistory
    inherited: States
    trackers: int
    is_sampled: bool
    default_size: bool
    node: int = 0
    identity: Hashable = None
    selector: FrameSelector = field(default_factory=FrameSelector)
    states: States = field(default_factory=dict)
    detectors: dict[int, str] = field(default_factory=dict)
    listed_trackers: set[int] = field(default_factory=set)
    unwritten: set[int] = field(default_factory=set)
    has_own_events: bool = False
    drawn_on: int | None = None
    snapshots_pixelate: bool | None = None
    outputs: dict[type[SourceSink[Any]], list[Any]] = field(default_factory=dict)
    placed: list[tuple[float, int, Step]] = field(default_factory=list)

    def add_step(self, step: Step, *, after: int | None = None) -> None:
        """It runs in the order of the nodes, or earlier: as soon as the node `after` has."""
        self.placed.append((self.node if after is None else after + 0.5, self.node, step))

    def steps_of(self, kind: type[AnyStep]) -> dict[int, AnyStep]:
        """Those so far, by node."""
        return {node: step for _, node, step in self.placed if isinstance(step, kind)}

    def distinguish(self, mark: Hashable) -> None:
        self.identity = self.identity, mark

    def state(self, kind: str, identity: Hashable, create: Callable[[], AnyState]) -> AnyState:
        """That of the same node in the plan before, or else a new one."""
        while (key := (kind, identity)) in self.states:
            identity = identity, "again"
        state: AnyState = self.inherited[key] if key in self.inherited else create()
        self.states[key] = state
        return state


@dataclass(frozen=True)
class Op(ABC, Generic[Options]):
    """A verb. Each call of it makes an instance, which is an immutable node of the graph.

    Attributes:
        verb: Its name in Python and Lua. Jobs' fingerprints hold it, and its options' names.
        schema: Its options.
        is_leaf: Nothing can follow it, so the call gives back what it was called on.
        input: The position of the node that this one was called on, or None for the stream.
        origin: Where it was written, as `file:line`.
    """

    verb: ClassVar[str]
    schema: ClassVar[type[msgspec.Struct]]
    is_leaf: ClassVar[bool] = False

    input: int | None
    origin: str = field(compare=False)
    options: Options

    @classmethod
    def create(cls, input: int | None, origin: str, /, **options: Any) -> Self:
        """The rest of this signature is the verb's. Raises SettingsError."""
        parsed: Any = parse_options(cls.schema, options, f"{origin}: {cls.verb}")
        return cls(input, origin, parsed)

    def implied(self, position: int, drawings: Sequence[Drawing]) -> "list[Op[Any]]":
        """The nodes that follow from this one, which is at `position`, for a source."""
        return []

    @abstractmethod
    def plan(self, planner: Planner, target: Target) -> Target:
        """Check it against what it is called on, and add its steps. The models are loaded."""

    def check(self, planner: Planner) -> None:
        """Raise for mistakes that show only once every node has been planned."""

    def error(self, problem: str) -> SettingsError:
        return SettingsError(f"{self.origin}: {problem}")

    def objects(self, target: Target) -> ObjectFilter:
        """The target of a verb that works on objects."""
        if not isinstance(target, ObjectFilter):
            raise self.error(f"{self.verb} needs objects: call it on what a detector finds")
        return target

    def roi(self, target: Target) -> Roi:
        """The target of a verb that works on frames."""
        if not isinstance(target, Roi) or target.tiles:
            raise self.error(f"{self.verb} works on a stream or a region")
        return target


@dataclass(frozen=True)
class ModelOp(Op[Options]):
    """A verb that takes a model, which is loaded with the graph."""

    model: ModelSpec


def deciding_settings(settings: Settings) -> dict[str, Any]:
    """Those that are given, and bear on a model's results."""
    return {k: v for k, v in not_default(settings).items() if k not in _SPEED_SETTINGS}
