"""The experts' scores between runs, so that their cache is warm after a restart."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np

from outsize.errors import ModelError
from outsize.system.files import read_json, write_atomically

VERSION = 1


def read_scores(path: Path, scores: np.ndarray) -> None:
    """Leaves `scores` as they are if the file is of no use."""
    with suppress(ModelError, KeyError, TypeError, ValueError, OverflowError):
        stored = read_json(path)
        known = np.array(stored["scores"], np.float32)
        if stored["version"] == VERSION and known.shape == scores.shape:
            scores[:] = np.nan_to_num(known).clip(0, 1)


def write_scores(path: Path, scores: np.ndarray) -> None:
    with suppress(OSError):  # A read-only cache only costs a cold start.
        path.parent.mkdir(parents=True, exist_ok=True)
        stored = {"version": VERSION, "scores": scores.astype(float).round(6).tolist()}
        write_atomically(path, json.dumps(stored).encode())
