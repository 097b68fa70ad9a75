"""Where a server's shards run: in its own process, in workers, or in both once it has grown."""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

from ..config import MAX_WORKERS, RunConfig
from ..errors import DeviceError, SettingsError, describe_error
from ..graph.builder import Graph, nodes_for
from ..graph.ops.output import options_for
from ..jobs.cluster.launchers import ProcessLauncher, RayLauncher
from ..jobs.cluster.messages import Launcher
from ..jobs.cluster.sizing import default_count, devices_meant
from ..jobs.cluster.supervisor import AWAITED_SECONDS
from ..jobs.head_start import HeadStart
from ..jobs.process import at_speed, few_cores
from ..runtime.core import PipelineCore, open_configured_device
from ..sinks.output_dir import OutputDir
from ..sinks.video import VideoSink
from ..sources.spec import SourceSpec
from ..util.threads import start_thread
from .errors import HttpError
from .graph_version import GraphVersion
from .links import LocalLink, ServerCoordinator, ShardLink
from .shard import Shard
from .sse import SseHub

log = logging.getLogger(__name__)

_WORKER = "videoinfer.server.worker:ShardWorker"
# How often the records of this process's shard go to clients.
_FEED_SECONDS = 0.05


class ShardProcesses:
    """Starts a server's shards and runs them until `stop`, or until one fails beyond replacing.

    Without a number of workers it takes `default_count`, now and whenever cameras are added. If
    that is one at first, the first shard is in this process.

    Args:
        expected: The cameras that are about to be added.
    """

    def __init__(
        self,
        config: RunConfig,
        version: GraphVersion,
        expected: Sequence[SourceSpec],
        folder: OutputDir | None,
        sse: SseHub,
        head_start: HeadStart,
        *,
        has_plugins: bool,
    ) -> None:
        self.is_stopped = False
        self._sse = sse
        is_given = config.workers is not None or config.ray is not None
        # A plugin may count on seeing all of the sources.
        self._grows = not (is_given or has_plugins)
        self._local: LocalLink | None = None
        self._threads: list[threading.Thread] = []
        self._failures: list[BaseException] = []
        self._awaited: list[ShardLink] = []
        self._slots, self._awaited_until = 0, 0.0
        launcher: Launcher
        if config.ray is not None:
            launcher = RayLauncher(config.ray, config.device, config.workers, _WORKER)
        else:
            device = open_configured_device(config)
            self._devices = devices_meant(config.device, device)
            launcher = ProcessLauncher(
                self._devices, config.workers or MAX_WORKERS, _WORKER, start=head_start.start_helper
            )
        self._launcher = launcher
        self.coordinator = ServerCoordinator(launcher, version.make, config, sse)
        if is_given:
            self._start_workers(len(launcher.devices))
        elif (count := self._count_for(expected, version.graph)) > 1:
            self._start_workers(count)
        else:
            head_start.close()
            shard = Shard(PipelineCore(version.graph, config, device), folder)
            self._local, self._slots = LocalLink(shard, self._sse), 1
            self._threads.append(start_thread("results", self._run, shard.run))

    def _count_for(self, cameras: Sequence[SourceSpec], graph: Graph) -> int:
        if not (self._grows and cameras):
            return 1
        encodes = False
        if default_count(self._devices, cameras, encodes=False) > max(self._slots, 1):
            # A mistake is told when the camera is added.
            with suppress(SettingsError):
                nodes = nodes_for(graph, cameras[-1].name, cameras[-1].params)
                encodes = bool(options_for(VideoSink, nodes))
        return default_count(self._devices, cameras, encodes=encodes)

    def grow(self, cameras: Sequence[SourceSpec], graph: Graph) -> None:
        """Start any further workers that these cameras, which are all that there will be, need."""
        self._start_workers(self._count_for(cameras, graph))

    def _start_workers(self, shards: int) -> None:
        if shards <= self._slots:
            return
        is_first = not self.has_workers
        self._awaited += map(self.coordinator.add_worker, range(self._slots, shards))
        self._slots, self._awaited_until = shards, time.monotonic() + AWAITED_SECONDS
        if is_first:
            self._threads.append(start_thread("workers", self._run, self.coordinator.run))

    @property
    def has_workers(self) -> bool:
        return self._slots > bool(self._local)

    @property
    def links(self) -> list[ShardLink]:
        """One for each shard, which may be starting."""
        return [*filter(None, [self._local]), *self.coordinator.links.values()]

    @property
    def is_healthy(self) -> bool:
        """A worker's death does not change it, unless no shard has been up for a long time."""
        is_served = self._local or time.monotonic() < self.coordinator.served_at + AWAITED_SECONDS
        return bool(is_served and not self.is_stopped and all(k.is_healthy for k in self.links))

    def await_links(self, new_cameras: int = 0) -> list[ShardLink]:
        """Those that are up, once the new workers are. It does not wait for a replacement."""
        coordinator, deadline = self.coordinator, time.monotonic() + AWAITED_SECONDS
        while True:
            if self.is_stopped or coordinator.is_stopped:
                cause = self._failures[0] if self._failures else coordinator.failure
                raise cause or HttpError(503, "the server is stopping")
            if not (links := self.links):
                raise next(iter(coordinator.refusals.values()))
            now, up = time.monotonic(), [link for link in links if link.is_up]
            is_starting = any(not (link.is_up or link.cause) for link in self._awaited)
            if up and not (is_starting and now < self._awaited_until):
                break
            if not up and coordinator.deaths and now > deadline:
                raise HttpError(503, "no worker is running")
            time.sleep(0.01)
        awaited, self._awaited = self._awaited, []
        for link in awaited:
            if error := coordinator.refusals.get(link.slot):
                self._tell_of_loss(link, error)
        if self._grows and awaited:
            self._keep_those_that_fit(up, awaited, new_cameras)
        return up

    def _keep_those_that_fit(
        self, up: list[ShardLink], new: Sequence[ShardLink], cameras: int
    ) -> None:
        """Before models are loaded, which may show that even fewer do."""
        by_gpu = defaultdict[str, list[ShardLink]](list)
        for link in up:
            by_gpu[self._launcher.devices[link.slot]].append(link)
        for links in by_gpu.values():
            fitting = links[-1].call(Shard.room_for_workers, math.ceil(cameras / len(by_gpu)))
            if not fitting.exception() and (count := fitting.result()):
                # Any shard that was there before has its memory already.
                kept = count + max(0, sum(link not in new for link in links) - 1)
                for link in links[kept:]:
                    up.remove(link)
                    self.give_up(link, DeviceError("its memory is needed for the cameras"))

    def give_up(self, link: ShardLink, error: Exception) -> None:
        """Go on without a shard that has no cameras, if it is a worker."""
        if link is not self._local:
            self.coordinator.give_up(link.slot, error)
            self._tell_of_loss(link, error)

    def _tell_of_loss(self, link: ShardLink, error: Exception) -> None:
        device = self._launcher.devices[link.slot]
        log.warning("Going on without a worker on %s: %s", device, describe_error(error))

    def _run(self, part: Callable[[], None]) -> None:
        try:
            part()
        except BaseException as error:
            self._failures.append(error)
        self.stop()

    def stop(self, failure: Exception | None = None) -> None:
        """Safe in a signal handler."""
        self.is_stopped = True
        self.coordinator.stop()
        if failure:
            self._failures.append(failure)
        if self._local:
            core = self._local.shard.core
            core.fail(failure) if failure else core.interrupt()

    def wait(self) -> None:
        """Until the shards have ended, with their last reports. Raises what has stopped them."""
        local = self._local
        with at_speed(), few_cores(on_gpu=bool(local and local.shard.core.device.name != "cpu")):
            while alive := [thread for thread in self._threads if thread.is_alive()]:
                alive[0].join(_FEED_SECONDS)
                if local:
                    self._sse.add_records(local.shard.feed.take_records())
        if local:
            self._sse.add_records(local.shard.feed.take_records())
            local.note(local.shard.make_report())
        if self._failures:
            raise self._failures[0]

    def close(self) -> None:
        self.stop()
        for thread in self._threads:
            thread.join()
        self._launcher.close()
        if self._local:
            self._local.shard.close()
