"""The fuzz targets, on seeded mutations of their seed inputs."""

import os
import random

import pytest
from fuzz_targets import TARGETS

INPUT_COUNT = int(os.environ.get("FUZZ_INPUT_COUNT", "200"))
JSON_TOKENS = b"NaN", b"1e999", b"[", b'"', rb"\ud800", b"null", b"9" * 5000


def mutate_input(rng, seeds):
    data = bytearray(rng.choice(seeds))
    for _ in range(rng.randint(1, 4)):
        index = rng.randint(0, len(data))
        match rng.randrange(6):
            case 0 | 1:  # Kinds, flags and IDs are small numbers.
                data[index : index + 1] = [rng.randrange(rng.choice([4, 12, 32, 256]))]
            case 2:
                del data[index : index + rng.randint(1, 8)]
            case 3:
                data[index : index + rng.randint(0, 4)] = rng.choice(JSON_TOKENS)
            case 4:
                data += rng.choice(seeds)
            case 5:
                data[index:] = rng.choice(seeds)
    return bytes(data[:60_000])


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.__name__)
def test_invariants_hold_for_mutated_inputs(target):
    rng, seeds = random.Random(0), TARGETS[target]
    for index in range(len(seeds) + INPUT_COUNT):
        data = seeds[index] if index < len(seeds) else mutate_input(rng, seeds)
        try:
            target(data)
        except Exception as error:
            error.add_note(f"input: {data!r:.2000}")
            raise
