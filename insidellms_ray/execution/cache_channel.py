"""Carries cache pages from the driver to a worker in a child process."""

import os
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from insidellms_ray.store.replies import ReadPage


def start_page_server(read_page: ReadPage) -> Connection:
    """Answer page requests on a thread, and return the child's end of the pipe. Closing that ends the thread."""
    driver_end, child_end = Pipe()

    def answer_requests() -> None:
        with driver_end, suppress(EOFError, ConnectionError):
            while True:
                driver_end.send_bytes(read_page(driver_end.recv()))

    threading.Thread(target=answer_requests, daemon=True).start()
    return child_end


def connect_to_page_server(file_descriptor: int) -> ReadPage:
    """Return a function that reads pages through the inherited pipe. Only one thread at a time may call it."""
    os.set_inheritable(file_descriptor, False)
    connection = Connection(file_descriptor)

    def read_page(page_number: int) -> bytes:
        connection.send(page_number)
        return connection.recv_bytes()

    return read_page
