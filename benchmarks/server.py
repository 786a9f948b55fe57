"""A real `outsize serve` process, on a free port."""

import re
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Self

import httpx
from prometheus_client.parser import text_string_to_metric_families

COMMAND = (sys.executable, "-m", "outsize")


class Server:
    def __init__(self, model: object, *options: object, command: Sequence[str] = COMMAND) -> None:
        arguments = [*command, "serve", str(model), "--port", "0", *map(str, options)]
        self.process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)
        self.log = ""
        while not (address := re.search(r"Serving .* at (\S+)\n", self.log)):
            if not self._read_line():
                raise RuntimeError(self.log)
        self.url = address[1]
        self.http = httpx.Client(base_url=self.url, timeout=600, trust_env=False)
        self._reader = threading.Thread(target=lambda: list(iter(self._read_line, "")), daemon=True)
        self._reader.start()

    def metrics(self, without: str = "") -> dict[str, float]:
        """By name and labels, like `kv_pages:held`. They are summed over the label `without`."""
        found = defaultdict[str, float](float)
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for name, labels, value, *_ in family.samples:
                own = (x for label, x in labels.items() if label != without)
                found[":".join([name.removeprefix("outsize_"), *own])] += value
        return dict(found)

    def wait_for(self, metric: str, least: float, most: float = float("inf")) -> None:
        deadline = time.monotonic() + 60
        while not least <= (value := self.metrics().get(metric, 0)) <= most:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{metric} stays at {value}")
            time.sleep(0.01)

    def stop(self, how: int | None = signal.SIGTERM) -> int:
        if how is not None:
            self.process.send_signal(how)
        status = self.process.wait(120)
        self._reader.join()
        return status

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop(signal.SIGKILL)
        self.http.close()

    def _read_line(self) -> str:
        assert self.process.stderr
        self.log += (line := self.process.stderr.readline())
        return line
