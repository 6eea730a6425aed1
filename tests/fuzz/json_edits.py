"""Mutates JSON as a tree. Flipping its bytes would mostly test the JSON parser."""

import copy
import json
from contextlib import suppress

EDGES = [
    *(None, True, False, "", " ", "\ud83d", "\0", "é世😀", '"', "\\", "\n", [], {}, [[]], [None]),
    *(0, 1, -1, 2, 3, 7, 64, 255, 1000, 2**31 - 1, 2**32, 2**63, -(2**63), 10**30),
    *(0.5, -0.0, 1e-30, 1e30, 1e308, float("inf"), float("nan")),
]
_LONGEST = 8000


def json_mutator(words):
    """`words` gives the keys and values that the target knows."""

    def mutate(data, rng, mutate_bytes):
        with suppress(ValueError, RecursionError):
            root = [json.loads(data)]
            for _ in range(rng.choice([1, 1, 2, 4])):
                _edit(root, words(), rng, mutate_bytes)
            if len(edited := json.dumps(root[0]).encode()) < _LONGEST:
                return edited
        return data

    return mutate


def _places(container):
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _places(container[key])


def _edit(root, words, rng, mutate_bytes):
    places = list(_places(root))
    container, key = rng.choice(places[1:] or places)
    old, (source, place) = container[key], rng.choice(places)
    new = copy.deepcopy(rng.choice([rng.choice(EDGES), rng.choice(words), source[place]]))
    name = rng.choice([word for word in (*rng.sample(words, 4), place, "x") if type(word) is str])
    action = rng.choice(["replace", "replace", "insert", "insert", "remove", "wrap", "respell"])
    if action == "respell" and isinstance(old, str):
        container[key] = mutate_bytes(old.encode(errors="replace")).decode(errors="replace")
    elif action == "wrap":
        container[key] = rng.choice([[old], {name: old}, json.dumps(old)])
    elif action == "remove" and container is not root:
        del container[key]
    elif action == "insert" and isinstance(old, dict):
        old[name] = new
    elif action == "insert" and container is not root:
        container.insert(key, new) if isinstance(key, int) else container.update({name: new})
    else:
        container[key] = new
