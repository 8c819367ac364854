"""Cells in a real Jupyter kernel, whose event loop is always running. The nox session `jupyter` runs it."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

pytestmark = pytest.mark.slow
pytest.importorskip("httpx")
pytest.importorskip("ipykernel")
jupyter_client = pytest.importorskip("jupyter_client")

SETUP = """
import asyncio, threading, httpx
import asyncdata as ad

client = httpx.AsyncClient(base_url={url!r}, trust_env=False)

async def ask(n):
    return int((await client.get(f"/{{n}}")).text)

pipeline = ad.items(range(6)) | ad.map(ask, concurrency=2)
"""


class Doubler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # Connections stay open, and so stay bound to a loop.

    def do_GET(self):
        body = str(2 * int(self.path[1:])).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def cell(tmp_path, monkeypatch):
    """Runs a cell, and gives its error as text. A cell that prints is interrupted."""
    (spec := tmp_path / "kernels/here").mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(
        json.dumps({"argv": argv, "display_name": "here", "language": "python"})
    )
    for variable in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(variable, os.fspath(tmp_path))
    manager, client = jupyter_client.manager.start_new_kernel(kernel_name="here")

    def hear(message):
        if message["content"].get("name") == "stdout" and message["content"]["text"].strip():
            manager.interrupt_kernel()

    def run(code):
        reply = client.execute_interactive(code, timeout=60, output_hook=hear, stop_on_error=False)["content"]
        return None if reply["status"] == "ok" else f"{reply['ename']}: {reply['evalue']}"

    with ThreadingHTTPServer(("127.0.0.1", 0), Doubler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            assert not run(SETUP.format(url=f"http://127.0.0.1:{server.server_port}"))
            yield run
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
            server.shutdown()


def test_a_shared_client_serves_every_sync_iteration(cell):
    for _ in range(3):
        assert not cell("assert pipeline.peek(2) == [0, 2]")
    assert not cell("assert list(pipeline) == [0, 2, 4, 6, 8, 10]")
    assert not cell("one, other = ad.Loader(pipeline), ad.Loader(pipeline)")
    assert not cell("assert list(one) == list(other) == list(one) == [0, 2, 4, 6, 8, 10]")
    assert "LoopError" in cell("await pipeline.apeek()")


def test_a_shared_client_serves_every_async_iteration(cell):
    assert not cell("assert await ask(4) == 8")
    for _ in range(2):
        assert not cell("assert await pipeline.apeek(2) == [0, 2]")
        assert not cell("got = []\nasync for n in ad.Loader(pipeline):\n    got.append(n)")
        assert not cell("assert sum(got) == 30")
    assert "apeek" in cell("pipeline.peek()")


def test_a_queue_of_the_kernels_loop(cell):
    source = """
queue = asyncio.Queue()
async def drain():
    while True:
        yield await queue.get()
"""
    assert not cell(source)
    assert "async for" in cell("ad.stream(drain).peek()")
    assert not cell("queue.put_nowait(1)\nassert await ad.stream(drain).apeek() == [1]")


@pytest.mark.parametrize("loop", ["for", "async for"])
def test_an_interrupt_loses_nothing(cell, loop):
    source = """
gate, got = threading.Event(), []
loader = ad.Loader(ad.items(range(6)) | ad.map(lambda n: (n == 3 and gate.wait(), n)[1]))
def tick():  # ipykernel's handler of an interrupt does not wake an idle loop.
    asyncio.get_running_loop().call_later(0.05, tick)
tick()
"""
    assert not cell(source)
    body = f"{loop} n in loader:\n    got.append(n)\n"
    # The interrupt must find the loop waiting, so another thread asks for it once it does.
    watch = """
def watch():
    while not (len(got) == 3 and loader._engine.epochs.unanswered):
        gate.wait(0.01)
    print("waiting", flush=True)
threading.Thread(target=watch).start()
"""
    assert cell(watch + body).startswith(("KeyboardInterrupt", "CancelledError"))
    assert not cell(f"gate.set()\n{body}assert got == list(range(6)), got")
