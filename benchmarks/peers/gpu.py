"""Logistic regression on a GPU with JAX and PyTorch. The inputs are PyTorch tensors on the device."""

import contextlib

LEARNING_RATE = 1e-3
STEPS_PER_GRAPH = 100


def add_synchronization(call):
    """Wrap ``call`` so that it returns only after the device has finished."""
    import torch

    def call_and_synchronize():
        result = call()
        torch.cuda.synchronize()
        return result

    return call_and_synchronize


def build_jax_adam(X, y, batch_indices, epochs):
    """Return a compiled call that runs Adam for ``epochs``. Each row of ``batch_indices`` is one batch."""
    import jax
    import optax

    adam = optax.adam(LEARNING_RATE)

    @jax.jit
    def run_epochs(X, y, batch_indices):
        def run_step(carry, row_indices):
            coef, state = carry
            X_batch = X[row_indices]
            gradient = (jax.nn.sigmoid(X_batch @ coef) - y[row_indices]) @ X_batch / len(row_indices)
            updates, state = adam.update(gradient, state)
            return (coef + updates, state), None

        def run_epoch(_, carry):
            carry, _ = jax.lax.scan(run_step, carry, batch_indices)
            return carry

        coef = jax.numpy.zeros(X.shape[1])
        coef, _ = jax.lax.fori_loop(0, epochs, run_epoch, (coef, adam.init(coef)))
        return coef

    arrays = [jax.dlpack.from_dlpack(tensor) for tensor in (X, y, batch_indices)]
    return lambda: run_epochs(*arrays).block_until_ready()


def build_torch_adam(X, y, batch_indices, epochs):
    """Return a call that runs Adam by replaying a CUDA graph, and its step count.

    Each epoch skips the batches that do not fill a whole graph.
    """
    import torch

    coef = torch.zeros(X.shape[1], device="cuda")
    graph_indices = batch_indices[:STEPS_PER_GRAPH].clone()
    graph_size = len(graph_indices)
    adam = torch.optim.Adam([coef], LEARNING_RATE, fused=True, capturable=True)

    def run_steps():
        for row_indices in graph_indices:
            X_batch = X.index_select(0, row_indices)
            coef.grad = (torch.sigmoid(X_batch @ coef) - y.index_select(0, row_indices)) @ X_batch / len(row_indices)
            adam.step()

    run_steps()  # initializes the optimizer's state before the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_steps()
    starts = range(0, len(batch_indices) - graph_size + 1, graph_size)

    def run_epochs():
        for _ in range(epochs):
            for start in starts:
                graph_indices.copy_(batch_indices[start : start + graph_size])
                graph.replay()

    return add_synchronization(run_epochs), epochs * len(starts) * graph_size


def build_torch_lbfgs(X, y, output_count, target_value, history_size):
    """Return a call that runs L-BFGS until the first evaluation at or below ``target_value``."""
    import torch
    from torch.nn import functional

    X_transposed = X.t().to_sparse_csr() if X.is_sparse_csr else X.T
    targets = y.float() if output_count == 1 else functional.one_hot(y).float()

    def run_lbfgs():
        params = torch.zeros(X.shape[1] + 1, output_count, device="cuda")
        coef, intercept = params.squeeze(1).split([X.shape[1], 1])  # views of params
        gradient = torch.zeros_like(params)

        def evaluate_objective():
            scores = X @ coef + intercept
            if output_count == 1:
                losses = functional.softplus(scores) - scores * targets
                derivatives = scores.sigmoid() - targets
            else:
                log_probabilities = scores.log_softmax(1)
                losses = -log_probabilities.gather(1, y[:, None])
                derivatives = log_probabilities.exp() - targets
            value = (losses.sum(dtype=torch.float64) + coef.square().sum() / 2) / len(y)
            if value <= target_value:
                raise StopIteration
            gradient.squeeze(1)[:-1] = X_transposed @ derivatives + coef
            gradient[-1] = derivatives.sum(0)
            params.grad = gradient / len(y)
            return value

        lbfgs = torch.optim.LBFGS(
            [params],
            lr=1,
            max_iter=3000,
            tolerance_grad=0,
            tolerance_change=0,
            history_size=history_size,
            line_search_fn="strong_wolfe",
        )
        with contextlib.suppress(StopIteration):
            lbfgs.step(evaluate_objective)
        return params

    return run_lbfgs
