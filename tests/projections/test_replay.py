"""The live state equals a full replay, and a snapshot plus a replay of the later commits."""

import hypothesis.strategies as st
from hypothesis import Phase, settings
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from clew.events.records import GENESIS_HASH, encode_commit
from clew.projections import snapshot
from clew.projections.invariants import find_violations
from clew.projections.reducers.dispatch import apply_record
from clew.projections.state.cluster import Cluster
from tests.scheduling import workloads
from tests.scheduling.scheduler_harness import SchedulerHarness

randoms = st.randoms(use_true_random=True)


class ReplayMachine(RuleBasedStateMachine):
    @initialize(random=randoms)
    def start(self, random):
        self.harness = SchedulerHarness(workloads.build_queue_file(random))
        self.harness.run(workloads.build_initial_nodes(random))
        self.commits = []
        self.take_snapshot()

    def commit(self):
        if self.harness.records:
            self.commits.append(encode_commit(self.harness.records, GENESIS_HASH))
            self.harness.records = []

    @rule(random=randoms, count=st.integers(1, 6))
    def send_commands(self, random, count):
        for _ in range(count):
            self.harness.run(*workloads.build_command(random, self.harness.cluster))
        self.commit()

    @rule(seconds=st.sampled_from([0.5, 2, 6, 30]))
    def advance_clock(self, seconds):
        self.harness.advance_time(seconds)
        self.commit()

    @rule()
    def take_snapshot(self):
        self.commit()
        self.snapshot = snapshot.encode_snapshot(self.harness.cluster)

    @rule()
    def prune_finished(self):
        self.harness.cluster.prune_finished(self.harness.cluster.position)

    def replay_commits(self, cluster):
        for commit in self.commits:
            if commit.first > cluster.position:
                for record in commit.decode_records():
                    apply_record(cluster, record)
        return cluster

    @invariant()
    def check_states_are_equal_and_valid(self):
        live = self.harness.cluster
        for cluster in (
            live,
            self.replay_commits(Cluster()),
            self.replay_commits(snapshot.decode_snapshot(self.snapshot)),
        ):
            assert find_violations(cluster) == []
            assert snapshot.compute_digest(cluster) == snapshot.compute_digest(live)
            assert snapshot.encode_snapshot(cluster) == snapshot.encode_snapshot(live)


# Shrinking is disabled: it takes minutes, and a smaller seed is not a simpler workload.
TestReplay = ReplayMachine.TestCase
TestReplay.settings = settings(max_examples=40, stateful_step_count=30, phases=[Phase.generate])
