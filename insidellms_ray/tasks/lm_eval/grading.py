"""Grades the rows of an lm-eval task on the driver, with the task's own filters and metrics."""

import logging
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import pyarrow as pa
from lm_eval.api.instance import Instance
from lm_eval.api.metrics import mean

from insidellms_ray.diagnostics.redaction import redact_secrets
from insidellms_ray.errors import ConfigError
from insidellms_ray.repeats import get_repeats, get_sample_outputs, measure_item
from insidellms_ray.statistics.measures import Measures
from insidellms_ray.store.values import Codec, to_json_value
from insidellms_ray.tasks.lm_eval.metrics import MEAN, Decomposition, decompose_aggregation
from insidellms_ray.tasks.lm_eval.probe import LmEvalProbe
from insidellms_ray.tasks.lm_eval.runtime import describe_exception, run_task_code
from insidellms_ray.tasks.lm_eval.scores import GroupMetrics, compute_group_score, replace_totals
from insidellms_ray.types import ProbeResult, ProbeScore

log = logging.getLogger(__name__)

type Item = Mapping[str, Any]
type Output = dict[str, Any]

_CODEC = Codec()
_GRADED_COLUMNS = ("status", "output", "output_typed", "score", "measures", "error")


class LmEvalGrader:
    """Holds an lm-eval task, which cannot be pickled. It also declares the task's metrics on `probe`."""

    def __init__(self, task: Any, probe: LmEvalProbe, secrets: Sequence[str]) -> None:
        self._task, self._probe, self._secrets = task, probe, secrets
        self._documents = task.eval_docs
        self._decompositions: dict[str, Decomposition | None] = {}
        self.document_count = len(self._documents)
        self.groups: dict[str, GroupMetrics] = {}

    def declare_metrics(self, item: Item) -> None:
        """Grade a made-up reply to `item`, which reveals the metrics and any broken or missing function."""
        for name, aggregation in self._task.aggregation().items():
            if not callable(aggregation):
                raise ConfigError(f"the metric {name} has an unknown `aggregation`.")
        examples = self._grade_example(item)
        declared = [
            f"{getattr(name, '__name__', name)},{ensemble.name}"
            for ensemble in self._task._filters
            for name in self._task.aggregation()
        ]
        # The main metric is the first that this document has. Others may apply only to later documents.
        keys = list(dict.fromkeys([*(key for key in declared if key in examples), *examples, *declared]))
        if not keys:
            raise ConfigError("it has no metrics.")
        directions = {key: self._task.higher_is_better().get(_get_metric_name(key), True) for key in keys}
        directions = {key: None if value is None else bool(value) for key, value in directions.items()}
        self._decompositions = {
            key: decompose_aggregation(self._get_aggregation(key), examples.get(key)) for key in keys
        }
        probe = self._probe
        probe.metric, probe.higher_is_better = keys[0], directions[keys[0]] is not False
        probe.measure_higher_is_better = directions
        probe.corpus_metrics = {
            key: decomposition.build_corpus_metric(key, directions[key])
            for key, decomposition in self._decompositions.items()
            if decomposition and decomposition.formula
        }
        self._compute_measures(examples)
        if get_repeats(probe) > 1 and (totals := self._list_totals()):
            raise ConfigError(
                f"`repeats` needs metrics that are means over the items, and {totals[0]} is not."
            )

    def grade_rows(self, rows: pa.Table) -> pa.Table:
        """Return `rows` with the outputs and measures of the successful ones. A failure fails only its item."""
        columns = {name: rows[name].to_pylist() for name in (*_GRADED_COLUMNS, "input", "input_typed")}
        positions = [position for position, status in enumerate(columns["status"]) if status == "success"]
        items, outputs = (
            [
                _CODEC.decode(columns[name][position], columns[f"{name}_typed"][position])
                for position in positions
            ]
            for name in ("input", "output")
        )
        with run_task_code():
            for position, values in zip(positions, self._grade_items(items, outputs), strict=True):
                worker_measures = columns["measures"][position]  # Such as the reasoning length.
                for name, value in zip(_GRADED_COLUMNS, values, strict=True):
                    columns[name][position] = value
                columns["measures"][position] += worker_measures
        for name in _GRADED_COLUMNS:
            field = rows.schema.field(name)
            rows = rows.set_column(
                rows.schema.get_field_index(name), field, pa.array(columns[name], field.type)
            )
        return rows

    def compute_score(self, measures: Measures, results: Iterable[ProbeResult[Any]]) -> ProbeScore:
        """Return the run's score. Each metric that is not a plain mean has the value of the task's own function."""
        score, keys = self._probe.summarize(measures), self._list_totals()
        # A user's filter may read the replies to other documents.
        checks_filters = self._probe.has_external_code and self._task.config.filter_list
        if not (keys or checks_filters):
            return score
        succeeded: Iterable[ProbeResult[Any]] = (result for result in results if result.status == "success")
        with run_task_code():
            if checks_filters and get_repeats(self._probe) == 1:
                succeeded = list(succeeded)
                keys = list(self._decompositions) if self._regrade_whole_run(succeeded) else keys
            rows = [result.output["metrics"] for result in succeeded if keys and result.output]
            totals = {
                key: to_json_value(self._get_aggregation(key)(values))
                for key in keys
                if (values := [row[key] for row in rows if key in row])
            }
        return replace_totals(score, self._probe.metric, totals)

    def compute_group_score(self, name: str, members: Sequence[tuple[Any, Measures]]) -> ProbeScore:
        return compute_group_score(self.groups[name], members)

    def _grade_example(self, item: Item) -> dict[str, Any]:
        """Return the metrics of the first made-up reply that the task can grade, or raise the last error."""

        def grade_reply(reply: str) -> dict[str, Any]:
            responses = {
                "generate_until": reply,
                "loglikelihood": [-1.0, False],
                "loglikelihood_rolling": -1.0,
            }
            output: Output = {
                "resps": [
                    [responses[request["type"]]] * request["repeats"] for request in _list_instances(item)
                ]
            }
            self._apply_filters([item], [output])
            self._compute_metrics(self._documents[item["id"]], output)
            return output["metrics"]

        for reply in (str(item["target"]), "", "1"):
            with suppress(Exception):
                return grade_reply(reply)
        return grade_reply("The answer is A.")

    def _list_totals(self) -> list[str]:
        return [key for key, decomposition in self._decompositions.items() if decomposition is not MEAN]

    def _get_aggregation(self, key: str) -> Any:
        return self._task.aggregation().get(_get_metric_name(key), mean)

    def _regrade_whole_run(self, results: Sequence[Any]) -> bool:
        """Grade `results` again if a filter gives other results for a whole run than for its batches."""
        items, outputs = [result.input for result in results], [result.output for result in results]
        stored = [output["filtered_resps"] for output in outputs]
        self._apply_filters(items, outputs)
        if repr(stored) == repr([to_json_value(output["filtered_resps"]) for output in outputs]):
            return False
        log.warning(
            f"Warning: a filter of {self._task.config.task} depends on the other documents. The totals are "
            "lm-eval's, but the stored item scores, which comparisons use, were filtered in batches."
        )
        for document, output in zip(self._read_documents(items), outputs, strict=True):
            self._compute_metrics(document, output)
        return True

    def _read_documents(self, items: Sequence[Item]) -> list[Any]:
        """Return the documents as they were before their prompts were built, which may have modified them."""
        ids = [item["id"] for item in items]
        if ids and hasattr(self._documents, "__getitems__"):
            return self._documents.__getitems__(ids)
        return [self._documents[doc_id] for doc_id in ids]

    def _grade_items(self, items: Sequence[Item], outputs: Sequence[Output]) -> Iterable[tuple[Any, ...]]:
        """Yield the values of _GRADED_COLUMNS. Filters get the whole batch, since some have a long set-up."""
        samples = [get_sample_outputs(self._probe, output) for output in outputs]
        try:
            self._apply_filters(
                [item for item, group in zip(items, samples, strict=True) for _ in group],
                [sample for group in samples for sample in group],
            )
            is_filtered = True
        except Exception:
            is_filtered = False
        for item, document, output, group in zip(
            items, self._read_documents(items), outputs, samples, strict=True
        ):
            try:
                if not is_filtered:
                    self._apply_filters([item] * len(group), group)
                yield self._grade_item(item, document, output, group)
            except (Exception, SystemExit) as error:
                message = redact_secrets(f"Grading failed: {describe_exception(error)}", self._secrets)
                yield "error", None, None, None, [], message[:4000].encode(errors="backslashreplace").decode()

    def _grade_item(
        self, item: Item, document: Any, output: Output, samples: Sequence[Output]
    ) -> tuple[Any, ...]:
        random.seed(item["id"])  # A grader that breaks ties at random must not depend on the batch.
        for sample in samples:
            self._compute_metrics(document, sample)
            sample["measures"] = self._compute_measures(sample["metrics"])
            sample["filtered_resps"] = to_json_value(sample["filtered_resps"])
            sample |= _build_preview(item, sample)
            if getattr(self._task, "multiple_input", 0):  # The contexts are the choices.
                sample["expected"] = [self._task.doc_to_text(document)]
        measures = dict(measure_item(self._probe, item, output))
        for sample in samples:
            del sample["measures"]
        try:
            text, typed = _CODEC.encode(output)
        except ValueError:  # A metric's value is an object of the task's own class.
            text, typed = _CODEC.encode(to_json_value(output))
        return "success", text, typed, measures.pop("score", None), list(measures.items()), None

    def _apply_filters(self, items: Sequence[Item], outputs: Sequence[Output]) -> None:
        """Set `filtered_resps` in each of `outputs`."""
        groups = [
            [
                Instance(
                    request["type"],
                    item["doc"],
                    (),
                    position,
                    resps=self._restore_responses(request, responses),
                )
                for position, (request, responses) in enumerate(
                    zip(_list_instances(item), output["resps"], strict=True)
                )
            ]
            for item, output in zip(items, outputs, strict=True)
        ]
        if not groups:
            return
        self._task._instances = [instance for group in groups for instance in group]
        try:
            self._task.apply_filters()
        finally:
            self._task._instances = None
        for output, group in zip(outputs, groups, strict=True):
            output["filtered_resps"] = {
                name: [instance.filtered_resps[name] for instance in group]
                for name in group[0].filtered_resps
            }

    def _restore_responses(self, request: Item, responses: list[Any]) -> list[Any]:
        """Return stored `responses` as lm-eval's models give them."""
        if request["type"] != "loglikelihood":
            return list(responses)
        # lm-eval converts `is_greedy` to an integer even where no metric uses it.
        return [
            (score, is_greedy if self._probe.needs_greedy else bool(is_greedy))
            for score, is_greedy in responses
        ]

    def _compute_metrics(self, document: Any, output: Output) -> None:
        output["metrics"] = {
            f"{name},{filter_name}": to_json_value(value) if isinstance(value, Real) else value
            for filter_name, responses in output["filtered_resps"].items()
            for name, value in self._task.process_results(dict(document), list(responses)).items()
        }

    def _compute_measures(self, values: Mapping[str, Any]) -> dict[str, float]:
        measures: dict[str, float] = {}
        for key, value in values.items():
            if decomposition := self._decompositions.get(key, MEAN):
                try:
                    statistics = list(map(float, decomposition.compute_statistics(value)))
                except TypeError, ValueError:
                    raise ValueError(f"the metric {key} cannot aggregate the value {value!r:.200}") from None
                measures.update(zip(decomposition.list_measures(key), statistics, strict=True))
        if math.isfinite(score := measures.get(self._probe.metric, math.nan)):
            measures["score"] = score
        return measures


def _get_metric_name(key: str) -> str:
    return key.rpartition(",")[0]


def _list_instances(item: Item) -> list[Item]:
    """Return the request that answers each of the item's lm-eval instances."""
    return [request for request in item["requests"] for _ in request.get("continuations", [None])]


def _build_preview(item: Item, output: Output) -> Output:
    """Return the fields that reports show, and the `answer` that a repeated sample votes for."""
    request, target = item["requests"][0], item["target"]
    if request["type"] == "generate_until":
        answer = next(iter(output["filtered_resps"].values()))[0]
        vote = None if answer == "[invalid]" else answer
        return {"response": output["resps"][0][0], "answer": vote, "expected": target}
    # Mutual information adds continuations without a context.
    if len(choices := request.get("continuations", ())) < 2 or "" in request["contexts"][1:]:
        return {}
    scores = [responses[0][0] for responses in output["resps"][: len(choices)]]
    preview = {"loglikelihoods": scores, "prediction": scores.index(max(scores))}
    if len(request["contexts"]) > 1:
        return preview
    labels = [choice.strip() for choice in choices]
    targets = target if isinstance(target, list) else [target]
    expected = [index for index, label in enumerate(labels) if index in targets or label in targets]
    return {**preview, "choices": labels, "expected": expected}
