"""`asyncio.gather` for every loop."""

import anyio


async def results_of(futures):
    return [await each for each in list(futures)]


async def in_tasks(client, count):
    """What `await client(i)` gives in each of `count` tasks."""
    results = [None] * count

    async def run(index):
        results[index] = await client(index)

    async with anyio.create_task_group() as tasks:
        for index in range(count):
            tasks.start_soon(run, index)
    return results
