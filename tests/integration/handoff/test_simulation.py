"""Thousands of schedules. SIMULATION_SCHEDULES and SIMULATION_FIRST_SEED ask for more, or for others."""

import os

import pytest

from tests.support.simulation import protocol as simulation

SCHEDULES = int(os.environ.get("SIMULATION_SCHEDULES", 4000))
FIRST_SEED = int(os.environ.get("SIMULATION_FIRST_SEED", 0))


@pytest.mark.timeout(900 + SCHEDULES // 20)
def test_no_schedule_breaks_a_rule():
    outcomes = simulation.run(range(FIRST_SEED, FIRST_SEED + SCHEDULES))
    reached = {outcome for kind, outcome in outcomes if kind == "Chaos"}
    assert reached >= {"loaded", "aborted", "died", "offer_gone", "peer_silent", "preempted", "transport"}
    assert outcomes["Slow", "loaded"] and outcomes["Schedule", "loaded"]
