from clew.projections.snapshot import compute_digest
from clew.service.storage.memory_storage import MemoryStorage
from tests.storage.sample_workload import SampleWorkload


async def test_finished_work_survives_the_loss_of_snapshots_and_history():
    storage, workload = MemoryStorage(), SampleWorkload(steps=30)
    await workload.write_to_log(storage.log)
    cluster, _ = await storage.recover_state()
    storage.create_checkpoint(cluster)
    projected_ids = set(cluster.finished)
    workload.run_steps(30)
    await workload.write_to_log(storage.log)
    ended = set(workload.cluster.finished)

    def truncate_snapshot():
        position, hash, body = storage.snapshots[-1]
        storage.snapshots[-1] = (position, hash, body[:-9])

    for corrupt in (lambda: None, truncate_snapshot, storage.drop_snapshots, storage.drop_history):
        corrupt()
        cluster, head = await storage.recover_state()
        results = await storage.find_finished(list(ended))

        assert (compute_digest(cluster), head.position) == (
            compute_digest(workload.cluster),
            workload.cluster.position,
        )
        assert set(results) == (projected_ids if storage.projected_position else set())
        assert set(cluster.finished) == ended - set(results)
