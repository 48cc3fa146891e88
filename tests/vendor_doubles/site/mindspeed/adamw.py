import torch


class AdamW(torch.optim.Optimizer):
    """Its moments appear at the first step, and its count is a tensor in each group."""

    def __init__(self, params, lr, betas, eps, weight_decay, adam_w_mode):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", torch.tensor(0)) + 1
            assert group["step"].is_cpu
            (beta1, beta2), count = group["betas"], int(group["step"])
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                if not state:
                    state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
                mean = state["exp_avg"].lerp_(weight.grad, 1 - beta1) / (1 - beta1**count)
                square = state["exp_avg_sq"].lerp_(weight.grad**2, 1 - beta2) / (1 - beta2**count)
                weight -= group["lr"] * (mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight)
