"""Ready embeddings on a tape. They come from outside the model, so no gradient passes them."""

from collections.abc import Callable

from torch import Tensor

from outsize.ops.autograd import Backward
from outsize.ops.batch import Batch
from outsize.ops.eager import EagerOps
from outsize.ops.operation import operation

Put = Callable[[Tensor, Tensor], None]  # To the device, from RAM.


@operation()
def replace_rows(ops: EagerOps, embedded: Tensor, batch: Batch, put: Put, /) -> Tensor:
    """In place: the tokens' embeddings, with the batch's own where it has them."""
    for first, rows, _ in batch.embeddings:
        put(embedded[first : first + len(rows)], rows)
    return embedded


@replace_rows.register_backward
def _(ctx: Backward, gradient: Tensor, embedded: object, batch: Batch, put: Put) -> list[Tensor]:
    for first, rows, _ in batch.embeddings:
        ctx.kernels.copy(gradient.data_ptr() + 4 * first * rows.shape[1], 0, rows.nbytes)
    return [gradient]
