"""GaLore as its paper has it, in plain PyTorch: an exact SVD, and moments in fp32."""

import torch


def leading_vectors(gradient, rank):
    """The singular vectors of its shorter side, as rows."""
    left, _, right = torch.linalg.svd(gradient.double(), full_matrices=False)
    return (left.T if gradient.shape[0] < gradient.shape[1] else right)[:rank].float()


class GaLore(torch.optim.Optimizer):
    """A group whose `rank` is 0 takes AdamW's steps."""

    def __init__(self, parameters, lr, weight_decay, rank, update_steps):
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "rank": rank})
        self.update_steps, self.steps = update_steps, 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for x in group["params"]:
                state, rank = self.state[x], min(group["rank"], min(x.shape) // 4)
                step = self._projected(state, x.grad, rank) if rank else self._adam(state, x.grad)
                x.mul_(1 - group["lr"] * group["weight_decay"]).sub_(group["lr"] * step)

    def _projected(self, state, gradient, rank):
        if (self.steps - 1) % self.update_steps == 0:
            basis = leading_vectors(gradient, rank)
            agreement = (basis * state.get("basis", basis)).sum(1, keepdim=True)
            state["basis"] = basis * agreement.sign()  # An SVD's signs are arbitrary.
        basis, wide = state["basis"], gradient.shape[0] < gradient.shape[1]
        step = basis.T @ self._adam(state, basis @ (gradient if wide else gradient.T))
        return (min(gradient.shape) / rank) ** 0.5 * (step if wide else step.T)

    def _adam(self, state, gradient):
        state["first"] = 0.9 * state.get("first", 0) + 0.1 * gradient
        state["second"] = 0.999 * state.get("second", 0) + 0.001 * gradient**2
        root = (state["second"] / (1 - 0.999**self.steps)).sqrt()
        return state["first"] / (1 - 0.9**self.steps) / (root + 1e-8)
