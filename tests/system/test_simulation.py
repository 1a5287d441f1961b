from collections import Counter

import pytest
from simulation import run_simulation


@pytest.mark.parametrize("first", range(0, 600, 200))
def test_invariants_hold_on_a_faulty_network(first):
    seen = sum(map(run_simulation, range(first, first + 200)), Counter())
    kinds = {"Message", "ConnectionLost", "RequestTimeout", "RequestCancelled", "run again"}
    kinds |= {"over max_memory", "shed"}
    kinds |= {"complete uploads", "truncated uploads", "bidirectional streams", "peer calls"}
    assert kinds <= seen.keys()


def test_simulation_is_deterministic_for_a_seed():
    assert [run_simulation(seed) for seed in range(15)] == [
        run_simulation(seed) for seed in range(15)
    ]
