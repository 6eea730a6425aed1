"""Keeps the fuzzer's targets working, without the fuzzer."""

import random

import pytest

from fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_are_accepted_and_mutants_raise_nothing(name):
    target, rng = TARGETS[name], random.Random(0)

    def flip(data):
        place = rng.randrange(len(data) + 1)
        return data[:place] + rng.randbytes(1) + data[place + 1 :]

    seeds = target.seeds()
    assert all(map(target.run, seeds))
    accepted = [target.run(target.mutate(rng.choice(seeds), rng, flip)) for _ in range(40)]
    assert not all(accepted)
