"""The messages that travel as protocol buffers. Their schema is the SDK's own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from google.protobuf.message import DecodeError
from tinker.proto import tinker_public_pb2 as schema

from outsize.engine.outputs import Logprob, RequestOutput
from outsize.engine.scores import unpacked
from outsize.errors import InputError
from outsize.server.budget import Account
from outsize.server.errors import unsupported
from outsize.server.tinker.losses import Loss

CONTENT_TYPE = "application/x-protobuf"
MAX_DATUMS = 1024  # In one request. The SDK divides a longer list.
MAX_TARGETS = 128  # At one position.
_TYPES = {schema.DTYPE_FLOAT32: np.float32, schema.DTYPE_INT64: np.int64}
_NO_LOGPROB = -99999.0  # Fills the rows of a top-k matrix that were not scored.
_TARGET_BYTES = 24  # What each target holds while it waits, besides its loss's inputs.


@dataclass(frozen=True)
class Datum:
    """A sequence with one target at each position, or several."""

    tokens: np.ndarray
    targets: np.ndarray
    inputs: Mapping[str, np.ndarray]  # Of the loss: a value for each target, in one row.


@dataclass(frozen=True)
class PassRequest:
    """The body of `forward_backward`, and of `forward`."""

    model_id: str
    seq_id: int
    data: list[Datum]
    loss: Loss
    forward_only: bool


def read_pass(body: bytes, vocab_size: int, account: Account) -> PassRequest:
    try:
        message = schema.ForwardBackwardRequest.FromString(body)
    except DecodeError as error:
        raise InputError("The body is not a protocol buffer. Upgrade the tinker SDK.") from error
    if message.head_losses:
        raise unsupported("head_losses")
    if not 0 < len(message.data) <= MAX_DATUMS:
        raise InputError(f"A request takes 1 to {MAX_DATUMS:,} datums.")
    config: dict[str, float | str] = dict(message.loss_fn_config)
    config |= {name: x.text or x.number for name, x in message.loss_fn_config_v2.items()}
    loss, data = Loss(message.loss_fn, config), []
    for place, each in enumerate(message.data):
        try:
            loss.check(set(each.loss_fn_inputs) - {"target_tokens"})
            data.append(_datum(each, vocab_size, account))
        except InputError as error:
            raise InputError(f"Datum {place}: {error}") from None
    return PassRequest(message.model_id, message.seq_id, data, loss, message.forward_only)


def write_pass(logprobs: Sequence[np.ndarray], loss: float) -> bytes:
    """Each datum's `logprobs` have the shape of its targets."""
    message = schema.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord")
    message.metrics["loss:sum"] = loss
    for values in logprobs:
        data = values.astype(np.float32).tobytes()
        tensor = schema.BatchedTensor(
            data=data,
            offsets=np.array([0, len(data)], np.int64).tobytes(),
            dtype=schema.DTYPE_FLOAT32,
            trailing_shape=values.shape[1:],
        )
        message.loss_fn_outputs.add(num_datums=1, fields={"logprobs": tensor})
    return message.SerializeToString()


def write_sample(result: RequestOutput, top: int, prompt_top: int, unscored: int) -> bytes:
    """`top` and `prompt_top` count the likeliest tokens to give at each position. The prompt's
    first `unscored` tokens get no log-probabilities."""
    message = schema.SampleResponse(prompt_cache_hit_tokens=result.num_cached_tokens)
    for output in result.outputs:
        scores, stopped = output.logprobs or [], output.finish_reason == "stop"
        message.sequences.add(
            stop_reason=schema.STOP_REASON_STOP if stopped else schema.STOP_REASON_LENGTH,
            tokens=np.array(output.token_ids, np.int32).tobytes(),
            logprobs=_logprobs(output.token_ids, scores),
            topk_sampled_logprobs=_likeliest(scores, top),
        )
    if result.prompt_logprobs:
        scored = [None] * unscored + result.prompt_logprobs[unscored:]
        message.prompt_logprobs = _logprobs(result.prompt_token_ids, scored)
        if likeliest := _likeliest(scored, prompt_top):
            message.topk_prompt_logprobs.CopyFrom(likeliest)
    return message.SerializeToString()


def _logprobs(tokens: Sequence[int], scores: Sequence[Mapping[int, Logprob] | None]) -> bytes:
    pairs = zip(tokens, scores, strict=True)
    return np.array([x[token].logprob if x else np.nan for token, x in pairs], np.float32).tobytes()


def _likeliest(
    scores: Sequence[Mapping[int, Logprob] | None], count: int
) -> schema.TopkLogprobs | None:
    if not count:
        return None
    tokens = np.zeros((len(scores), count), np.int32)
    logprobs = np.full(tokens.shape, _NO_LOGPROB, np.float32)
    for row, own in enumerate(scores):
        ranked = sorted(unpacked(own or {}).items(), key=lambda pair: pair[1].rank)
        for column, (token, score) in enumerate(ranked[:count]):
            tokens[row, column], logprobs[row, column] = token, score.logprob
    return schema.TopkLogprobs(
        token_ids=tokens.tobytes(), logprobs=logprobs.tobytes(), k=count, length=len(scores)
    )


def _datum(message: schema.Datum, vocab_size: int, account: Account) -> Datum:
    if not all(chunk.HasField("encoded_text") for chunk in message.model_input):
        raise InputError("model_input may only hold text. Train on images with `outsize train`.")
    tokens = _array(b"".join(chunk.encoded_text.tokens for chunk in message.model_input), np.int32)
    if not len(tokens) or "target_tokens" not in message.loss_fn_inputs:
        raise InputError("it needs some tokens, and target_tokens in its loss_fn_inputs.")
    shape = tuple(message.loss_fn_inputs["target_tokens"].shape) or tokens.shape
    if shape[:1] != tokens.shape or len(shape) > 2 or not 0 < math.prod(shape[1:]) <= MAX_TARGETS:
        raise InputError(
            f"model_input has {len(tokens):,} tokens, so target_tokens needs as many rows, of up "
            f"to {MAX_TARGETS} tokens each."
        )
    each = _TARGET_BYTES + 8 * len(message.loss_fn_inputs)
    account.charge(each * math.prod(shape), "datums")
    inputs = {name: _tensor(name, x, shape) for name, x in message.loss_fn_inputs.items()}
    targets = inputs.pop("target_tokens").reshape(shape)
    for name, ids in ("model_input", tokens), ("target_tokens", targets):
        if ids.dtype.kind != "i" or ids.min() < 0 or ids.max() >= vocab_size:
            raise InputError(f"{name} must be token ids, from 0 to {vocab_size - 1}.")
    return Datum(tokens, targets, inputs)


def _tensor(name: str, message: schema.Tensor, shape: tuple[int, ...]) -> np.ndarray:
    """Its values in one row. It must have that `shape`."""
    if message.dtype not in _TYPES:
        raise InputError(f"{name} must be float32 or int64.")
    if message.HasField("sparse_csr"):
        values = _dense(name, message.sparse_csr, _TYPES[message.dtype], shape)
    else:
        values = _array(message.dense, _TYPES[message.dtype])
    if values.size != math.prod(shape) or tuple(message.shape) not in ((), shape):
        raise InputError(f"{name} must have the shape {list(shape)}: a value for each target.")
    if not np.isfinite(values).all():
        raise InputError(f"{name} holds a value that is not finite.")
    return values.ravel()


def _dense(name: str, sparse: schema.SparseCsr, dtype: type, shape: tuple[int, ...]) -> np.ndarray:
    values: np.ndarray = np.zeros(shape, dtype)
    try:
        counts = np.diff(_array(sparse.crow_indices, np.int64))
        rows = np.arange(shape[0]).repeat(counts.clip(None, MAX_TARGETS))
        values[rows, _array(sparse.col_indices, np.int64)] = _array(sparse.values, dtype)
    except (IndexError, ValueError) as error:
        raise InputError(f"{name} is not a sparse matrix of shape {list(shape)}.") from error
    return values


def _array(data: bytes, dtype: type) -> np.ndarray:
    if len(data) % np.dtype(dtype).itemsize:
        raise InputError("a tensor is cut short.")
    return np.frombuffer(data, dtype)
