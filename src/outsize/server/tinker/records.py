"""The routes of the SDK's `RestClient`, which list runs and checkpoints, and delete those."""

from datetime import UTC, datetime

from starlette.requests import Request

from outsize.errors import InputError
from outsize.server.encoding import Json
from outsize.server.guard import take_json
from outsize.server.tinker import bodies
from outsize.server.tinker.checkpoints import SCHEME, STATE, Checkpoint, Checkpoints
from outsize.service.saving import read_spec

MAX_PAGE = 1000


class Records:
    """Each method answers a route from the drive, off the event loop."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints

    def runs(self, request: Request) -> Json:
        page, cursor = _page(request, len(runs := self._checkpoints.runs()))
        return {"training_runs": [*map(self._run, runs[page])], "cursor": cursor}

    def run(self, request: Request) -> Json:
        return self._run(request.path_params["run"])

    def of_run(self, request: Request) -> Json:
        self._checkpoints.run(run := request.path_params["run"])
        return {"checkpoints": self._described(self._checkpoints.of_run(run))}

    def of_all(self, request: Request) -> Json:
        every = [each for run in self._checkpoints.runs() for each in self._checkpoints.of_run(run)]
        page, cursor = _page(request, len(every))
        return {"checkpoints": self._described(every[page]), "cursor": cursor}

    def weights_info(self, request: Request) -> Json:
        uri = bodies.OfCheckpoint.model_validate(take_json(request)).tinker_path
        spec = read_spec(self._checkpoints.find(checkpoint := Checkpoint.parse(uri)))
        return {
            "base_model": self._checkpoints.run(checkpoint.run)["base_model"],
            "is_lora": True,
            "lora_rank": spec.rank,
            "train_attn": spec.attention,
            "train_mlp": spec.mlp,
            "train_unembed": spec.head,
        }

    def delete(self, request: Request) -> Json:
        self._checkpoints.record(checkpoint := _named(request))
        self._checkpoints.delete(checkpoint)
        return {}

    def set_ttl(self, request: Request) -> Json:
        ttl = bodies.SetTtl.model_validate(take_json(request)).ttl_seconds
        self._checkpoints.describe(_named(request), ttl)
        return {}

    def _run(self, run: str) -> Json:
        record, saved = self._checkpoints.run(run), self._described(self._checkpoints.of_run(run))
        last = {each["checkpoint_type"]: each for each in saved}
        return {
            "training_run_id": run,
            "base_model": record["base_model"],
            "model_owner": "outsize",
            "is_lora": True,
            "lora_rank": record["rank"],
            "last_request_time": saved[-1]["time"] if saved else _date(record["time"]),
            "last_checkpoint": last.get("training"),
            "last_sampler_checkpoint": last.get("sampler"),
            "user_metadata": record["user_metadata"],
        }

    def _described(self, checkpoints: list[Checkpoint]) -> list[Json]:
        """The oldest first."""
        return sorted(map(self._checkpoint, checkpoints), key=lambda each: each["time"])

    def _checkpoint(self, checkpoint: Checkpoint) -> Json:
        record, folder = self._checkpoints.record(checkpoint), self._checkpoints.folder(checkpoint)
        return {
            "checkpoint_id": f"{checkpoint.kind}/{checkpoint.name}",
            "checkpoint_type": "training" if checkpoint.kind == STATE else "sampler",
            "time": _date(record["time"]),
            "tinker_path": checkpoint.uri,
            "size_bytes": sum(path.stat().st_size for path in folder.iterdir()),
            "user_metadata": record["user_metadata"],
            "expires_at": record["expires"] and _date(record["expires"]),
        }


def _named(request: Request) -> Checkpoint:
    return Checkpoint.parse(SCHEME + "{run}/{kind}/{name}".format(**request.path_params))


def _page(request: Request, total: int) -> tuple[slice, Json]:
    try:
        offset = max(0, int(request.query_params.get("offset", 0)))
        limit = min(MAX_PAGE, max(1, int(request.query_params.get("limit", 100))))
    except ValueError:
        raise InputError("limit and offset must be whole numbers.") from None
    return slice(offset, offset + limit), {"offset": offset, "limit": limit, "total_count": total}


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds")
