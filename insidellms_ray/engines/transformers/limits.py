"""Bounds on the work and memory of one step."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class BatchLimits:
    max_tokens: int
    """Tokens in one forward pass."""
    max_sequences: int
    """Sequences that decode at once."""
    max_logit_rows: int
    """Positions whose logits are in memory at once."""
    max_draft_tokens: int
    """Draft tokens in one step, over all sequences."""
    cache_fraction: float
    """The fraction of the available memory that the KV cache may take."""

    @classmethod
    def from_model(cls, model: Any, gpu_fraction: float = 1.0) -> "BatchLimits":
        """Return the defaults for the device of `model`, of which this worker has `gpu_fraction`."""
        row_bytes = 4 * model.config.get_text_config().vocab_size
        if model.device.type == "cpu":
            return cls(768, 256, max(1, 2**27 // row_bytes), 96, 1.0)
        # A GPU starts the next step before the last one's tokens reach the host, which rules out drafts.
        return cls(8192, 1024, max(1, 2**30 // row_bytes), 0, 0.8 * gpu_fraction)

    def reserve_states(self, state_bytes: int, available_bytes: int) -> "BatchLimits":
        """Return limits that give half the cache's memory to recurrent states of `state_bytes` per sequence."""
        state_count = max(8, int(self.cache_fraction / 2 * available_bytes) // max(1, state_bytes))
        return replace(
            self,
            max_tokens=min(self.max_tokens, 64 * state_count),
            max_sequences=min(self.max_sequences, state_count),
            max_draft_tokens=0,  # A rejected draft would leave no state to continue from.
            cache_fraction=self.cache_fraction / 2,
        )

    def halve_sizes(self) -> "BatchLimits":
        """Return smaller limits, or equal ones if they are at their minimum."""
        return replace(
            self,
            max_tokens=max(1, self.max_tokens // 2),
            max_sequences=max(1, self.max_sequences // 2),
            max_logit_rows=max(1, self.max_logit_rows // 2),
            max_draft_tokens=self.max_draft_tokens // 2,
            cache_fraction=self.cache_fraction * (0.8 if self.max_sequences > 1 else 1),
        )
