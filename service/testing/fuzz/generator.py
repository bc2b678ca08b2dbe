"""Generates a scenario from a seed.

No step depends on the result of another, so a scenario stays valid when any step is removed.
"""

import msgspec

from ..scenarios.schema import Scenario
from .agent_generator import AgentGenerator
from .plain_generator import PlainGenerator


def generate_scenario(seed: int) -> Scenario:
    """Return the scenario of `seed`. Only odd seeds have agents that run commands."""
    generator = AgentGenerator(seed) if seed % 2 else PlainGenerator(seed)
    return msgspec.convert(generator.generate_scenario(), Scenario)
