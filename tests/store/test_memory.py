"""Memory use does not grow with the total size of the replies."""

import subprocess
import time
from contextlib import suppress

import psutil

REPLY_COUNT, REPLY_BYTES = 400, 10**6
MAX_RUN_BYTES = 1.4e9
"""For the driver and the worker together. Holding every row in both would exceed it."""
MAX_READER_BYTES = REPLY_COUNT * REPLY_BYTES


def measure_peak_memory(*args, cwd):
    """Run `insidellms args`, and return the peak resident bytes of its process tree."""
    process, peak_bytes = psutil.Popen(["insidellms", *args], cwd=cwd, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            processes = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
        time.sleep(0.1)
    assert process.returncode == 0
    return peak_bytes


def test_run_report_export_and_diff_stream_large_replies(write_config, tmp_path):
    (tmp_path / "echo.py").write_text(
        "from insidellms_ray import Probe\n"
        "class EchoProbe(Probe):\n"
        "    name = 'echo'\n"
        "    def run(self, model, data):\n"
        "        return {'response': model.generate(str(data)), 'score': 1}\n"
    )
    model = {"type": "dummy", "args": {"canned_response": "x" * REPLY_BYTES}}
    write_config(imports=["echo.py"], model=model, probe="echo", dataset={"items": list(range(REPLY_COUNT))})
    assert measure_peak_memory("run", "config.yaml", cwd=tmp_path) < MAX_RUN_BYTES
    for command in ("report results", "export results -o -", "diff results results"):
        assert measure_peak_memory(*command.split(), cwd=tmp_path) < MAX_READER_BYTES, command
