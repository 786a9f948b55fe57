"""The requests that travel as JSON."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from outsize.engine.params import MAX_LOGPROBS
from outsize.options.rl import MAX_CHOICES
from outsize.options.training import MAX_RANK
from outsize.server.encoding import Json
from outsize.server.fields import Fields, Items

_TEN_YEARS = 10 * 366 * 24 * 3600
Number = Annotated[int, Field(ge=0, lt=10**18)]  # By which the SDK tells its calls apart.
Ttl = Annotated[int, Field(gt=0, le=_TEN_YEARS)]
Label = Annotated[str, Field(max_length=4096)]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class Body(Fields):
    """The body of a route. Its `type` only repeats the route."""

    harmless: ClassVar[tuple[str, ...]] = ("type",)


class Lora(Fields):
    rank: Annotated[int, Field(ge=1, le=MAX_RANK)]
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True


class Optimiser(Fields):
    type: Literal["adamw"] = "adamw"


class NewModel(Body):
    session_id: str
    model_seq_id: Number
    base_model: str | None = None
    user_metadata: Json | None = None
    optimizer_config: Optimiser | None = None


class CreateModel(NewModel):
    lora_config: Lora


class LoadWeights(NewModel):
    path: str
    optimizer: bool


class OfModel(Body):
    model_id: str


class ModelCall(OfModel):
    seq_id: Number


class Adam(Fields):
    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0


class OptimStep(ModelCall):
    adam_params: Adam


class Save(ModelCall):
    ttl_seconds: Ttl | None = None
    user_metadata: Annotated[dict[Label, Label], Field(max_length=128)] | None = None


class SaveWeights(Save):
    path: str  # A name, despite what it is called.
    overwrite: bool = False


class SaveForSampler(Save):
    path: str | None = None
    sampling_session_seq_id: Number = 0
    kind: Literal["snapshot", "inflight"] = "snapshot"


class OfSession(Body):
    session_id: str


class CreateSampler(OfSession):
    sampling_session_seq_id: Number
    base_model: str | None = None
    model_path: str | None = None


class TextChunk(Fields):
    type: Literal["encoded_text"] = "encoded_text"
    tokens: Items[int]


class ModelInput(Fields):
    chunks: Items[TextChunk]


class Sampling(Fields):
    max_tokens: int | None = None
    seed: int | None = None
    stop: str | list[Any] | None = None
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0


class Sample(Body):
    # A datum's own `logprobs` are all that `stable_reinforce` needs here.
    harmless = ("type", "record_stability_info")
    neutral: ClassVar[Json] = {"prompt_alt_tokens_k": 0}
    sampling_session_id: str
    seq_id: Number
    prompt: ModelInput
    sampling_params: Sampling
    num_samples: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    prompt_logprobs: bool = False
    prompt_logprobs_last_n: Annotated[int, Field(ge=1)] | None = None
    topk_prompt_logprobs: TopCount = 0
    topk_sample_logprobs: TopCount = 0


class OfFuture(Body):
    harmless = ("allow_metadata_only",)
    request_id: str


class OfCheckpoint(Body):
    tinker_path: str


class SetTtl(Body):
    ttl_seconds: Ttl | None = None
