"""The reconcile loop between Clew and Kubernetes, which survives outages of either."""

import asyncio
import logging
from collections.abc import Callable
from itertools import count

from ..client import AsyncClient
from ..common.gc_tuning import GcProfile, configure_gc
from ..wire.errors import ClewError, ForbiddenError, UnauthorizedError, UnavailableError
from .binder import Binder
from .clew_cache import ClewCache, get_unpaused_cluster
from .evictor import Evictor
from .kube_cache import KubeCache
from .kube_client import KubeClient
from .plan import ReleaseOptions
from .plan_executor import PlanExecutor
from .pod_backoff import PodBackoff
from .reconciler import Reconciler
from .settings import ControllerSettings
from .status_updater import StatusUpdater
from .work_queue import WorkQueue

logger = logging.getLogger("clew.kubernetes")

_RECONNECT_SECONDS = 1


class Controller:
    """Runs the informers, the reconcile loop, the binder and the status updater."""

    def __init__(
        self, kube_client: KubeClient, client: AsyncClient, settings: ControllerSettings
    ) -> None:
        self._kube_client, self._client, self._settings = kube_client, client, settings
        self._work_queue = work_queue = WorkQueue()
        self.kube_cache = KubeCache(kube_client, settings.scheduler_name, work_queue)
        self._pod_backoff = PodBackoff(work_queue)
        self._status_updater = StatusUpdater(kube_client, self.kube_cache)
        self._binder = Binder(
            kube_client, self.kube_cache, work_queue, self._pod_backoff, self._status_updater
        )

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Run until cancelled. Startup errors are raised; later ones are retried, except a 401."""
        await self._wait_until_resumed()
        if (await self._client.whoami()).role != "admin":
            raise ForbiddenError("the token must be an admin's, since it acts for the pods' users")
        await self._client.queue("root", partition=self._settings.partition)
        await self.kube_cache.list_objects()
        # Most objects that exist now are long-lived and have no reference cycles.
        configure_gc(GcProfile.KUBERNETES, freeze=True)
        on_ready()
        try:
            async with asyncio.TaskGroup() as tasks:
                for run_loop in (
                    self.kube_cache.run_informers,
                    self._binder.run,
                    self._status_updater.run,
                    self._run_sessions,
                ):
                    tasks.create_task(run_loop())
        except* ClewError as errors:
            raise errors.exceptions[0] from None

    async def _wait_until_resumed(self) -> None:
        """Wait while Clew is paused: a restored log may imply outdated evictions and bindings."""
        for attempt in count():
            try:
                await get_unpaused_cluster(self._client)
                return
            except UnavailableError as error:
                if error.code != "paused":
                    raise
            if attempt == 0:
                logger.warning("Clew is paused: no pod is bound or evicted until `clew resume`")
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _run_sessions(self) -> None:
        """Start a new session after each error from Clew."""
        while True:
            try:
                await self._wait_until_resumed()
                await self._run_session()
            except* UnauthorizedError as errors:
                raise errors.exceptions[0] from None
            except* ClewError as errors:
                logger.warning("resynchronizing with Clew after an error: %s", errors.exceptions[0])
            self._binder.clear_queues()
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _run_session(self) -> None:
        """Rebuild the Clew cache, enqueue every pod and node, and reconcile until an error."""
        client, settings = self._client, self._settings
        kube_cache, work_queue = self.kube_cache, self._work_queue
        clew_cache = ClewCache(client, kube_cache.cluster_id, work_queue)
        await clew_cache.load_state()
        work_queue.add_pods(kube_cache.pods)
        for name in kube_cache.nodes:
            work_queue.add_node(name)
        reconciler = Reconciler(kube_cache, clew_cache, self._binder, self._pod_backoff, settings)
        executor = PlanExecutor(
            client, clew_cache, self._pod_backoff, kube_cache.cluster_id, settings.partition
        )
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(clew_cache.follow_events())
            tasks.create_task(self._status_updater.poll_pending_reasons(client, clew_cache))
            evictor = Evictor(
                self._kube_client, client, kube_cache, work_queue, self._status_updater, tasks
            )
            config_version = clew_cache.config_version
            await clew_cache.wait_for_sync()
            while True:
                await work_queue.has_work.wait()
                await kube_cache.wait_for_sync()
                if config_version != clew_cache.config_version:
                    config_version = clew_cache.config_version
                    self._pod_backoff.expire_all()
                await self._reconcile_once(clew_cache, reconciler, executor, evictor)

    async def _reconcile_once(
        self,
        clew_cache: ClewCache,
        reconciler: Reconciler,
        executor: PlanExecutor,
        evictor: Evictor,
    ) -> None:
        """Drain the work queue into a plan, and apply it to both systems."""
        work_queue = self._work_queue
        # The caches cannot change between here and the first await.
        plan = reconciler.build_plan(work_queue)
        while clew_cache.non_pod_containers:
            options = ReleaseOptions("it does not represent a pod")
            plan.releases.setdefault(options, []).append(clew_cache.non_pod_containers.pop())
        self._binder.apply_plan(plan, work_queue.stale_nodes)
        self._status_updater.apply_plan(plan)
        evictor.start_evictions(plan.evictions)
        work_queue.stale_nodes.clear()
        if not reconciler.unsubmitted_pods:
            work_queue.has_work.clear()
        stale_nodes = await executor.execute_plan(plan)
        work_queue.stale_nodes |= stale_nodes
        await self._binder.recheck_allocations(self._client)
        if plan.writes_to_clew:
            await clew_cache.wait_for_sync()
