"""Chooses an arm for a request. A key's arm depends only on the key, the route's name and the arms' names and weights.

It is weighted rendezvous hashing. Each arm draws a waiting time from its name and the key, at a rate equal to its
weight, and the earliest wins. Raising one weight shortens only that arm's times, so keys move to it and nowhere else;
leaving an arm out moves only its own keys.
"""

import math
import random
from collections.abc import Collection, Mapping

from xxhash import xxh3_64_intdigest


class Split:
    def __init__(self, route: str, weights: Mapping[str, float]) -> None:
        # Replicas of different releases must agree, so these bytes and the hash may never change.
        self._arms = [(arm, f"{route}\0{arm}\0".encode(), weight) for arm, weight in sorted(weights.items()) if weight]

    def choose(self, key: bytes | None, among: Collection[str] | None = None) -> str:
        """With no key it chooses at random. `among` must hold an arm that has weight."""
        chosen, earliest = "", math.inf
        for arm, prefix, weight in self._arms:
            if among is None or arm in among:
                uniform = random.random() if key is None else (xxh3_64_intdigest(prefix + key) >> 11) / 2**53
                if (wait := -math.log1p(-uniform) / weight) < earliest or not chosen:
                    chosen, earliest = arm, wait
        return chosen
