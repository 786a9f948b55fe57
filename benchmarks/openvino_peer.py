"""The second peer: OpenVINO GenAI, on llama.cpp's files."""

import random
import time
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai

from outsize.system.processor import Processor

# Activations in int8, by groups of 32, and in fp32. Which is faster depends on the processor.
GROUP_SIZES = 32, 0


class OpenVino:
    def __init__(self, gguf: Path, group_size: int) -> None:
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.max_num_batched_tokens, scheduler.cache_size = 512, 2
        scheduler.enable_prefix_caching = False
        settings = {
            "INFERENCE_NUM_THREADS": Processor.detect().threads,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": group_size,
        }
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(gguf, scheduler, "CPU", settings)
        self._requests = 0
        self.decode(1, 32, 2)

    def prefill(self, tokens: int) -> float:
        start, _request = time.perf_counter(), self._submit(tokens, 1)
        self._finish()
        return tokens / (time.perf_counter() - start)

    def decode(self, sequences: int, context: int, steps: int) -> float:
        requests = [self._submit(context, steps + 2 * sequences + 2) for _ in range(sequences)]
        while not all(request.can_read() for request in requests):
            self._pipeline.step()
        self._pipeline.step()  # A new shape is compiled first.
        start = time.perf_counter()
        for _ in range(steps):
            self._pipeline.step()
        seconds = time.perf_counter() - start
        assert self._pipeline.get_metrics().scheduled_requests == sequences
        for request in requests:
            request.cancel()
        self._finish()
        return sequences * steps / seconds

    def _submit(self, length: int, most: int) -> Any:
        config = openvino_genai.GenerationConfig()
        config.max_new_tokens, config.ignore_eos = most, True
        tokens = openvino.Tensor(np.array([random.choices(range(100, 30_000), k=length)]))
        self._requests += 1
        return self._pipeline.add_request(self._requests, tokens, config)

    def _finish(self) -> None:
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
