"""PyTorch versions of the batch bookkeeping that vLLM's CPU build does in C++, under the same names.

A request has a row in the batch and a slot in the runner's state; `slots` maps one to the other.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def _rows(slots: Tensor, query_starts: Tensor) -> Iterator[tuple[int, int, int, int]]:
    """Yield each request's row, slot, first token and end token."""
    starts = query_starts.tolist()
    for row, slot in enumerate(slots.tolist()):
        if slot >= 0:
            yield row, slot, starts[row], starts[row + 1]


def gather_block_table_cpu(table: Tensor, output: Tensor, slots: Tensor, num_blocks: Tensor, padded_rows: int) -> None:
    output[: len(slots)] = table[slots]


def compute_slot_mapping_cpu(
    table: Tensor,
    output: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    pad: int,
) -> None:
    output.fill_(pad)
    if enabled:
        owners = slots.repeat_interleave(query_starts[: len(slots) + 1].diff())
        where = positions[: len(owners)]
        output[: len(owners)] = table[owners, where // block_size].long() * block_size + where % block_size


def compute_slot_mapping_v1(
    query_starts: Tensor, positions: Tensor, table: Tensor, output: Tensor, block_size: int
) -> None:
    """The one kernel that model runner V1 needs."""
    rows = torch.arange(len(query_starts) - 1)
    compute_slot_mapping_cpu(table, output, rows, query_starts, positions, block_size, True, -1)


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_tokens: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    tokens: Tensor,
    prefill_lens: Tensor,
    computed: Tensor,
) -> None:
    for _, slot, start, end in _rows(slots, query_starts):
        done = int(computed[slot])
        if done < prefill_lens[slot]:
            input_ids[start:end] = tokens[slot, done : done + end - start]


def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int, query_starts: Tensor, slots: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    following = torch.zeros(num_tokens, dtype=torch.int64)
    for _, slot, start, end in _rows(slots, query_starts):
        known = tokens[slot, int(computed[slot]) + 1 :][: end - start]
        following[start : start + len(known)] = known
    return following


def prepare_pos_seq_lens_cpu(
    slots: Tensor, query_starts: Tensor, computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    starts = query_starts[: len(slots) + 1]
    counts, done = starts.diff(), computed[slots]
    seq_lens.zero_()
    seq_lens[: len(slots)] = done + counts
    shifts = (done - starts[:-1]).repeat_interleave(counts)
    positions[: len(shifts)] = torch.arange(len(shifts)) + shifts


def prepare_mrope_positions_cpu(
    positions: Tensor,
    prompt_positions: Tensor,
    deltas: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    prefill_lens: Tensor,
    computed: Tensor,
) -> None:
    """A prompt's M-RoPE positions come from the model, one row for each axis. Later tokens count on from them."""
    axes = len(positions)
    for _, slot, start, end in _rows(slots, query_starts):
        done = int(computed[slot])
        if done < prefill_lens[slot]:
            positions[:, start:end] = prompt_positions[axes * slot : axes * (slot + 1), done : done + end - start]
        else:
            positions[:, start:end] = torch.arange(done, done + end - start) + deltas[slot]


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    slots: Tensor,
    last_sampled: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    prefill_lens: Tensor,
    *drafts: Any,
) -> Tensor:
    last = query_starts[1 : len(slots) + 1].long() - 1
    decoding = seq_lens[: len(slots)] > prefill_lens[slots]
    input_ids[last[decoding]] = last_sampled[slots[decoding]].flatten().to(input_ids.dtype)
    return last


def post_update_cpu(
    slots: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_starts: Tensor | None,
    tokens: Tensor,
    total_lens: Tensor,
) -> None:
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        if num_sampled[row]:
            token, length = int(sampled[row, 0]), int(total_lens[slot])
            last_sampled[slot] = token
            tokens[slot, length : length + 1] = token  # A slice, since the last token may fall past the end.
            total_lens[slot] = length + 1
            if token_counts is not None:
                token_counts[slot, token] += 1
        if query_starts is not None:
            computed[slot] += query_starts[row + 1] - query_starts[row]


class Noise(torch.Generator):
    """A random generator set by seed and position alone, so that batching and preemption change no seeded answer."""

    def __new__(cls, seed: int, position: int) -> "Noise":
        return super().__new__(cls).manual_seed(hash((seed, position)))

    # Model runner V1 rewinds a generator after a partial prefill, which PyTorch's CPU generator cannot do.
    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> None:
        pass


def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *precision: Any,
) -> Tensor:
    sampled = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if slot >= 0 and temperatures[slot] > 0:
            generator = Noise(int(seeds[slot]), int(positions[row]))
            noise = -(-torch.rand(logits.shape[1], dtype=torch.float64, generator=generator).log()).log()
            sampled[row] = (logits[row] / (temperatures[slot] if apply_temperature else 1) + noise).argmax()
    return sampled


def apply_logit_bias_cpu(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed: Tensor,
    num_biased: Tensor,
    biased: Tensor,
    bias: Tensor,
    min_lens: Tensor,
    num_stops: Tensor,
    stop_if_forced: Tensor,
    stops: Tensor,
    any_stop_if_forced: bool,
) -> None:
    """Apply allowed_token_ids, logit_bias and min_tokens."""
    for row, slot in enumerate(slots.tolist()):
        scores = logits[row]
        if num_allowed[slot]:
            keep = allowed[slot, : num_allowed[slot]]
            kept = scores[keep]
            scores.fill_(-torch.inf)[keep] = kept
        scores[biased[slot, : num_biased[slot]]] += bias[slot, : num_biased[slot]]
        if positions[row] + 1 < min_lens[slot]:
            stop = stops[slot, : num_stops[slot]]
            before = scores[stop]
            scores[stop] = -torch.inf
            if stop_if_forced[slot] and scores.isneginf().all():  # A grammar leaves nothing but to stop.
                scores[stop] = before
