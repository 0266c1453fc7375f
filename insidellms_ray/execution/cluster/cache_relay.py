"""Carries cache pages from the driver to Ray workers, which cannot read the output directory.

Ray cannot call a driver, so an actor queues the workers' requests, and a thread of the driver answers them.
"""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from insidellms_ray.execution.cluster.connection import ray
from insidellms_ray.store.replies import ReadPage


class _PageRelay:
    def __init__(self) -> None:
        self._requests = asyncio.Queue[int]()
        self._responses: dict[int, asyncio.Future[bytes]] = {}

    async def request_page(self, page_number: int) -> bytes:
        if page_number not in self._responses:
            self._responses[page_number] = asyncio.get_running_loop().create_future()
            self._requests.put_nowait(page_number)
        return await self._responses[page_number]

    async def exchange_pages(self, pages: dict[int, bytes]) -> list[int]:
        """Publish `pages`, then wait for requests and return their page numbers."""
        for page_number, content in pages.items():
            self._responses.pop(page_number).set_result(content)
        page_numbers = [await self._requests.get()]
        return page_numbers + [self._requests.get_nowait() for _ in range(min(15, self._requests.qsize()))]


@contextmanager
def serve_cache_pages(read_page: ReadPage) -> Iterator[ReadPage]:
    """Yield a picklable function that calls `read_page` on the driver."""
    # On the driver's node, the relay survives the loss of any worker node. Each worker has one request at most.
    node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    relay = ray.remote(_PageRelay).options(num_cpus=0, max_concurrency=10_000, label_selector=node).remote()

    def answer_requests() -> None:
        pages: dict[int, bytes] = {}
        with suppress(ray.exceptions.RayError):
            while True:
                pages = {number: read_page(number) for number in ray.get(relay.exchange_pages.remote(pages))}

    thread = threading.Thread(target=answer_requests, daemon=True)
    thread.start()
    try:
        yield partial(_request_page, relay)
    finally:
        if ray.is_initialized():
            ray.kill(relay)
            thread.join()


def _request_page(relay: Any, page_number: int) -> bytes:
    return ray.get(relay.request_page.remote(page_number))
