"""Connectionist temporal classification (Graves et al., 2006), in a fixed number of kernels.

torch's own makes the host wait for a GPU, cannot be captured in a graph, and has a backward pass
that is not deterministic there, which would break exact resume.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

LOG_ZERO = -1e30


def ctc_loss(logits: Tensor, labels: Tensor, label_smoothing: float = 0) -> Tensor:
    """-log P(label) for each of N x T x C logits. Labels are N x L, padded with the blank, 0.

    Label smoothing spreads a fraction of each symbol over the others, and does not affect blanks.
    """
    log_probs = logits.float().log_softmax(2)
    with torch.no_grad():
        log_likelihood, alignment = _compute_alignment(log_probs, labels)
    # Given the alignment, the gradient is that of a cross-entropy in each frame.
    expected = (alignment * log_probs).sum((1, 2))
    losses = -(log_likelihood + expected - expected.detach())
    if not label_smoothing:
        return losses
    on_symbols = alignment[..., 1:]
    spread = on_symbols.mean(2, keepdim=True) - on_symbols
    return losses - label_smoothing * (spread * log_probs[..., 1:]).sum((1, 2))


def _compute_alignment(log_probs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each label's log-likelihood, and the posterior probability of each class in each frame."""
    count, frames, classes = log_probs.shape
    states = pad(torch.stack([0 * labels, labels], 2).flatten(1), (0, 1))  # Blank, symbol, blank...
    position = torch.arange(states.shape[1], device=labels.device)
    last = 2 * (labels > 0).sum(1, keepdim=True)
    emitted = log_probs.gather(2, states[:, None].expand(-1, frames, -1))
    emitted = emitted.masked_fill((position > last)[:, None], LOG_ZERO)
    # The backward pass is the forward pass of the mirror image, so both run as one batch.
    starts = torch.cat([(position < 2).expand(count, -1), (position >= last - 1).flip(1)])
    both = torch.cat([emitted, emitted.flip(1, 2)]).permute(1, 2, 0).contiguous()
    paths = _run_forward_algorithm(both, torch.cat([states, states.flip(1)]).T, starts.T).permute(
        2, 0, 1
    )
    through = paths[:count] + paths[count:].flip(1, 2) - emitted
    through = through.masked_fill((position > last)[:, None], LOG_ZERO)
    total = through[:, 0].logsumexp(1)
    log_likelihood = total.masked_fill(total < LOG_ZERO / 2, -torch.inf)
    alignment = through.softmax(2) @ one_hot(states, classes).float()
    return log_likelihood, alignment


def _run_forward_algorithm(emitted: Tensor, states: Tensor, starts: Tensor) -> Tensor:
    """T x S x N: the log-probability of all paths that are in each state at each frame."""
    # A repeated symbol needs a blank between its two.
    no_skip = (states == pad(states, (0, 0, 2, -2))).contiguous() * LOG_ZERO
    paths = pad(emitted, (0, 0, 2, 0), value=LOG_ZERO)
    paths[0, 2:].masked_fill_(~starts, LOG_ZERO)
    stay, step, skip = (paths.narrow(1, start, len(states)).unbind() for start in (2, 1, 0))
    for t in range(len(paths) - 1):
        stay[t + 1].add_(stay[t].logaddexp(step[t]).logaddexp(skip[t] + no_skip))
    return paths[:, 2:]
