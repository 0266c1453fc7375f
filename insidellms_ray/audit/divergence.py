"""The KL divergence metric, and the texts and tokens with the highest KL."""

import heapq
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import orjson

from insidellms_ray.audit.metrics import Metric
from insidellms_ray.audit.pairing import StoredRun
from insidellms_ray.config.audit import ComparisonSettings
from insidellms_ray.reports.items import truncate_text
from insidellms_ray.statistics.intervals import compute_skew_corrected_interval
from insidellms_ray.statistics.resampling import compute_bootstrap_interval
from insidellms_ray.statistics.verdicts import KL_FLOORS, Verdict

_TOP_TEXT_COUNT = 8
_TOP_TOKEN_COUNT = 18
_EXCERPT_TOKEN_COUNT = 160
_MIN_TOKEN_OCCURRENCES = 3


def summarize_divergence(
    stored: StoredRun, floor: float, settings: ComparisonSettings, level: float, seed: int
) -> tuple[Metric, dict[str, Any] | None]:
    """Return the KL metric of a model pair's run, and its `drift` entry, which is None if KL is 0.

    The interval resamples texts, not tokens. Equal models have a KL of exactly 0, so there is no hypothesis
    test: a mean above `floor` is a change with a p-value of 0.
    """
    run = stored.run
    text_kls: list[float] = []
    position_kls: list[np.ndarray] = []
    top_texts: list[tuple[float, int, dict[str, Any]]] = []
    token_kl_sums: defaultdict[str, float] = defaultdict(float)
    token_counts: Counter[str] = Counter()
    agreement_count = 0
    for batch in stored.results.iter_batches(run, ["score", "output"]):
        for row in batch.drop_null().to_pylist():
            output = orjson.loads(row["output"])
            text_kls.append(row["score"])
            position_kls.append(np.array(output["kl"], np.float32))
            agreement_count += sum(output["top1"])
            token_counts.update(output["tokens"])
            for token, kl in zip(output["tokens"], output["kl"], strict=True):
                token_kl_sums[token] += kl
            push = heapq.heappush if len(top_texts) < _TOP_TEXT_COUNT else heapq.heappushpop
            push(top_texts, (row["score"], -row["index"], output))
    metric = Metric(
        name=run.probe,
        task=run.probe,
        kind="divergence",
        n=len(text_kls),
        left_out=run.n - len(text_kls),
        derivative_errors=run.errors,
    )
    if not text_kls:
        return metric, None

    text_means, all_positions = np.array(text_kls), np.concatenate(position_kls)
    mean, low, high = float(text_means.mean()), None, None
    if analytic_interval := compute_skew_corrected_interval(text_means, level):
        rng = np.random.default_rng(abs(seed))
        bounds = (*analytic_interval, *compute_bootstrap_interval(text_means, level, settings.resamples, rng))
        low, high = max(0.0, min(bounds)), max(bounds)
    is_changed = mean > floor
    # Below a 16-bit floor, rounding can mask a real change. Only an explicit `kl_floor` accepts that much.
    margin = KL_FLOORS["float32"] if settings.kl_floor is None else floor
    models = stored.entry.identity["model"]
    is_same_model = models["base"] == models["derivative"]
    is_equivalent = (is_same_model or (mean if high is None else high) <= margin) and not metric.left_out
    metric = replace(
        metric,
        verdict=Verdict.CHANGED
        if is_changed
        else Verdict.EQUIVALENT
        if is_equivalent
        else Verdict.INCONCLUSIVE,
        significant=is_changed,
        base_mean=0.0,
        derivative_mean=mean,
        delta=mean,
        ci_low=low,
        ci_high=high,
        p_value=float(not is_changed),
        p_adjusted=float(not is_changed),
        margin=floor,
        same_run=is_same_model,
        min_detectable_change=floor,
        details={
            "floor": floor,
            "tokens": len(all_positions),
            "median": float(np.median(all_positions)),
            "p99": float(np.quantile(all_positions, 0.99)),
            "top1_agreement": agreement_count / len(all_positions),
        },
    )
    if not all_positions.any():
        return metric, None
    # The mean KL of a rare token mostly reflects its context, so rank frequent tokens if there are any.
    frequent_tokens = [token for token, count in token_counts.items() if count >= _MIN_TOKEN_OCCURRENCES]
    token_means = {
        token: token_kl_sums[token] / token_counts[token] for token in frequent_tokens or token_counts
    }
    return metric, {
        "texts": [
            _build_excerpt(-index, kl, output) for kl, index, output in sorted(top_texts, reverse=True)
        ],
        "tokens": [
            {"token": truncate_text(token, 40), "kl": token_means[token], "count": token_counts[token]}
            for token in heapq.nlargest(_TOP_TOKEN_COUNT, token_means, key=token_means.__getitem__)
        ],
    }


def _build_excerpt(index: int, mean_kl: float, output: dict[str, Any]) -> dict[str, Any]:
    """Return the window of a text's tokens that is centred on its highest KL."""
    token_count, peak_index = len(output["kl"]), int(np.argmax(output["kl"]))
    start = max(0, min(peak_index - _EXCERPT_TOKEN_COUNT // 2, token_count - _EXCERPT_TOKEN_COUNT))
    window = slice(start, start + _EXCERPT_TOKEN_COUNT)
    return {
        "index": index,
        "kl": mean_kl,
        "cut_before": start > 0,
        "cut_after": window.stop < token_count,
        "tokens": [truncate_text(token, 40) for token in output["tokens"][window]],
        "token_kl": output["kl"][window],
        "top1": output["top1"][window],
    }
