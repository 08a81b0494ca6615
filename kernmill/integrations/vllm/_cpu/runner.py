"""vLLM's runner for CPUs without Triton, with kernmill's sampling and with n-gram speculation.

A request's drafts follow its last token through the model, and each of those rows samples as it
would have alone. A draft stands if it is what the row before it sampled. So speculation changes no
token, whether greedy or drawn from a seed.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from kernmill import ops


def _draw(
    sampler: Any, logits: Tensor, rows: Any, _: Any, positions: Tensor, *cuts: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    """The last step of vLLM's sampler, which has divided by the temperature already."""
    states, rows = sampler.sampling_states, rows.numpy()
    ids = ops.sample(
        logits,
        states.seeds_np[rows],
        positions,
        temperature=np.sign(states.temperature_np[rows]),
        top_k=states.top_k_np[rows],
        top_p=states.top_p_np[rows],
    )
    if sampler.return_sampling_mask or sampler.logprobs_mode.startswith("processed"):
        logits = apply_top_k_top_p(logits, *cuts)
    return ids.long(), logits


def propose(history: NDArray[Any], shortest: int, longest: int, count: int) -> list[int]:
    """What followed the first earlier occurrence of the longest suffix that has one."""
    ends, best = np.arange(len(history) - 1), None
    for length in range(1, min(longest, len(history) - 1) + 1):
        ends = ends[ends >= length - 1]
        ends = ends[history[ends - (length - 1)] == history[-length]]
        if not len(ends):
            break
        if length >= shortest:
            best = ends[0]
    return [] if best is None else history[best + 1 : best + 1 + count].tolist()


class Runner(StandaloneCPUModelRunner):
    _sampled: tuple[Any, Any] | None = None  # The last batch, and how many tokens each request got.

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        self.structured_outputs_worker.mask_stride += self.vllm_config.num_speculative_tokens
        self.sampler._sample_random = partial(_draw, self.sampler)

    def _dummy_sampler_run(self, hidden_states: Tensor) -> None:
        """Logits come in the model's dtype, or in f32 once a setting has changed them."""
        super()._dummy_sampler_run(hidden_states)
        zero = torch.zeros(1, dtype=torch.int64)
        _draw(self.sampler, torch.zeros(1, self.vocab_size).float(), zero, None, zero, None, None)

    def prepare_inputs(self, scheduler_output: Any, batch_req_state: Any) -> Any:
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        if not (scheduled := scheduler_output.scheduled_spec_decode_tokens):
            return batch
        drafts = [scheduled.get(request, ()) for request in batch.req_ids]
        counts = np.array([1 + len(tokens) for tokens in drafts], np.int32)
        starts = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
        places = np.arange(starts[-1], dtype=np.int32) - starts[:-1].repeat(counts)
        rows = (batch.query_start_loc_np[1:] - counts).repeat(counts) + places
        # The scheduler pads with -1. Any real token will do, since it is verified like a draft.
        batch.input_ids.numpy()[rows[places > 0]] = [max(t, 0) for some in drafts for t in some]
        batch.logits_indices = torch.from_numpy(rows).long()
        batch.cu_num_logits, batch.cu_num_logits_np = torch.from_numpy(starts), starts
        batch.expanded_idx_mapping = torch.from_numpy(batch.idx_mapping_np.repeat(counts))
        batch.expanded_local_pos = torch.from_numpy(places)
        self._is_padding = np.array([t < 0 for some in drafts for t in (0, *some)])
        return batch

    def sample(self, hidden_states: Any, input_batch: Any, grammar_output: Any) -> Any:
        output, *_ = super().sample(hidden_states, input_batch, grammar_output)
        if len(input_batch.logits_indices) > input_batch.num_reqs:
            self._verify(input_batch, output)
        self._sampled = input_batch, output.num_sampled
        return output, output.num_sampled, output.num_rejected

    def _verify(self, batch: Any, output: Any) -> None:
        starts, places = batch.cu_num_logits_np, batch.expanded_local_pos.numpy()
        counts = np.diff(starts)
        owners = np.arange(batch.num_reqs).repeat(counts)
        sampled, fed = np.full((2, batch.num_reqs, counts.max()), -1, np.int64)
        sampled[owners, places] = output.sampled_token_ids.numpy()[:, 0]
        tokens = batch.input_ids[batch.logits_indices].numpy()
        fed[owners, places] = np.where(self._is_padding, -1, tokens)
        stands = (fed[:, 1:] == sampled[:, :-1]) & (fed[:, 1:] >= 0)
        kept, decodes = 1 + stands.cumprod(1).sum(1), output.num_sampled.numpy() > 0
        output.sampled_token_ids = torch.from_numpy(sampled)
        output.num_sampled = torch.from_numpy(kept * decodes)
        output.num_rejected = torch.from_numpy((counts - kept) * decodes)

    def take_draft_token_ids(self) -> Any:
        if self._sampled is None:
            return None
        (batch, counts), self._sampled = self._sampled, None
        config, states, drafts = self.vllm_config.speculative_config, self.req_states, []
        lookup = config.prompt_lookup_min, config.prompt_lookup_max, config.num_speculative_tokens
        for row, count in zip(batch.idx_mapping_np, counts.tolist(), strict=True):
            history = states.all_token_ids[row, : states.total_len[row]].numpy()
            drafts.append(propose(history, *lookup) if count else [])
        return DraftTokenIds(batch.req_ids, drafts)
