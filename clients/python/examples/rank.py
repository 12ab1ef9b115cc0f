"""Ranks candidates for one user, and then for several at once: `python rank.py localhost:8001`.

It expects a model `ctr` with the inputs `user_id` and `item_id`.
"""

import asyncio
import sys

import numpy as np

from freshrank_client import AsyncClient, Client

ITEMS = np.array([11, 12, 13, 14])


def rank_one(target):
    with Client(target) as client:
        client.wait_for_version("ctr", 1)
        best = client.rank("ctr", {"user_id": 7}, {"item_id": ITEMS}, top_k=2)
        print(f"user 7: items {ITEMS[best.positions]}, version {best.version}")


async def rank_many(target, users):
    async with AsyncClient(target, monotonic=True) as client:
        calls = (client.rank("ctr", {"user_id": user}, {"item_id": ITEMS}, top_k=2) for user in users)
        for user, best in zip(users, await asyncio.gather(*calls), strict=True):
            print(f"user {user}: items {ITEMS[best.positions]}, version {best.version}")


if __name__ == "__main__":
    rank_one(sys.argv[1])
    asyncio.run(rank_many(sys.argv[1], [8, 9]))
