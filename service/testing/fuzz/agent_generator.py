"""Random steps for nodes whose agents run commands."""

from typing import ClassVar

from .plain_generator import Fields, PlainGenerator, StepFactory


class AgentGenerator(PlainGenerator):
    """Generates scenarios in which every node has an agent and every request has a command."""

    node_counts: ClassVar = {1: 2, 2: 4, 3: 3, 4: 1}

    def choose_step_weights(self) -> dict[StepFactory, int]:
        common_weights: dict[StepFactory, int] = {
            self.generate_submit: 12,
            self.generate_advance: 10,
        }
        fault_factories: list[StepFactory] = [
            *(
                self.generate_service_stall,
                self.generate_clock_step,
                self.generate_restore,
                self.generate_rewind,
            ),
            *(
                self.generate_agent_fault,
                self.generate_supervisor_stall,
                self.generate_supervisor_kill,
                self.generate_outage,
            ),
        ]
        rare_factories: list[StepFactory] = [
            *(
                self.generate_request,
                self.generate_cancel,
                self.generate_move,
                self.generate_renew,
                self.generate_drain,
                self.generate_device_change,
            ),
            *(
                self.generate_foreign_allocation,
                self.generate_config_change,
                self.generate_full_disk,
                self.generate_snapshot,
                self.generate_master_deadlock,
            ),
        ]
        weights = dict.fromkeys(fault_factories, 2) | dict.fromkeys(rare_factories, 1)
        return common_weights | {
            factory: weights[factory] for factory in weights if self.uses_feature(factory.__name__)
        }

    def generate_scenario(self) -> Fields:
        fields = super().generate_scenario()
        fields["agents"] = fields.pop("nodes")
        return fields | {"crash_rate": self.random.choice([0, 0, 0.05, 0.2])}

    def create_node_spec(self, id: str) -> Fields:
        spec = super().create_node_spec(id) | {"heartbeat_timeout": 30}
        spec.pop("confirms", None)
        return spec

    def create_request(self, resources: Fields) -> Fields:
        random = self.random
        script = f"sleep {random.choice([1, 2, 5, 12, 30, 90])}"
        if self.uses_feature("commands that ignore SIGTERM", 0.4):
            script = f"trap '' TERM; {script}"
        if self.uses_feature("failing commands", 0.4):
            script += "; exit 1"
        return {"resources": resources, "command": ["sh", "-c", script]}

    def generate_release(self) -> list[Fields]:
        """Return a `cancel` step, because only its node can release a command."""
        return self.generate_cancel()

    def generate_agent_fault(self) -> list[Fields]:
        action = self.random.choice(["stall", "kill"])
        return self.generate_node_fault(action, "agent")

    def generate_supervisor_stall(self) -> list[Fields]:
        return self.generate_node_fault("stall", "supervisor")

    def generate_node_fault(self, action: str, process: str) -> list[Fields]:
        """Return a fault that lasts a few steps, or sometimes overlaps the faults that follow."""
        node = self.random.choice(self.nodes)
        steps = [{action: {process: node}}, *self.generate_workload()]
        steps.append({"advance": self.random.choice([3, 20, 40])})
        return (
            steps if self.uses_feature("overlapping faults", 0.5) else [*steps, {"recover": node}]
        )

    def generate_supervisor_kill(self) -> list[Fields]:
        return [{"kill": {"supervisor": self.random.choice(self.nodes)}}]

    def generate_rewind(self) -> list[Fields]:
        return (
            self.generate_log_replacement("rewind")
            + self.generate_advance()
            + self.add_random_fault({"resume": True})
        )

    def generate_lost_history(self) -> list[Fields]:
        fault_factories = [
            self.generate_cancel,
            self.generate_agent_fault,
            self.generate_supervisor_kill,
        ]
        fault = (
            self.random.choice(fault_factories)()
            if self.uses_feature("faults in lost history", 0.6)
            else []
        )
        return self.generate_workload() + fault + self.generate_advance()
