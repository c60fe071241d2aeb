"""vLLM sends a `collective_rpc` to every data-parallel replica, but returns only one's answer."""

import asyncio
from typing import Any


async def ask_replicas(engine: Any, method: str, *args: Any) -> dict[int, list[Any]]:
    """Call the workers of each replica behind an `AsyncLLM`. The keys are the replicas' ranks."""
    client = engine.engine_core
    calls = (
        client._call_utility_async("collective_rpc", method, None, args, None, engine=identity)
        for identity in client.core_engines
    )
    return dict(zip(client.engine_ranks_managed, await asyncio.gather(*calls), strict=True))
