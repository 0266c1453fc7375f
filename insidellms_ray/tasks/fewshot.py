"""Selects the few-shot examples of each item."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from random import Random
from typing import Any

from insidellms_ray.datasets.task import Dataset
from insidellms_ray.errors import ConfigError
from insidellms_ray.tasks.definition import FewShot
from insidellms_ray.tasks.items import Example, call_for_row, get_prompt, get_prompt_field
from insidellms_ray.types import Row


class FewShotSampler:
    """Samples examples from `pool`, a dataset of `(row_id, row)` pairs.

    `sample_indices` draws the same rows as lm-eval. `get_examples` then replaces those that duplicate the
    item's question, without changing the examples of any other item.
    """

    def __init__(
        self, config: FewShot, pool: Dataset, render_example: Callable[[Row], Example], pool_holds_items: bool
    ) -> None:
        self.config, self._pool, self._render_example = config, pool, render_example
        self._pool_holds_items = pool_holds_items
        self._examples: dict[int, tuple[Example, set[str]]] = {}
        self._first_rows = list(islice(pool.read(), config.count))
        available_count = len(self._first_rows)
        if pool_holds_items:
            available_count = len(self._all_rows) - max(Counter(self._content_hashes).values(), default=0)
        if available_count < config.count:
            raise ConfigError(
                f"num_fewshot is {config.count}, but {pool.source} provides only {available_count} examples."
            )

    @cached_property
    def _all_rows(self) -> list[tuple[int, Any]]:
        return list(self._pool.read())

    @cached_property
    def _content_hashes(self) -> list[str]:
        return [_get_content_hash(row_id) for _, (row_id, _) in self._all_rows]

    def sample_indices(self, generator: Random, row_id: str) -> list[int]:
        """Return pool indices for the row `row_id`. Call it for every row, in order, with one `generator`."""
        count, is_random = self.config.count, self.config.sampler == "random"
        if not (is_random or self._pool_holds_items):
            return list(range(count))
        all_indices = range(len(self._all_rows))
        if not self._pool_holds_items:
            return generator.sample(all_indices, min(count + self.config.draw_extra, len(all_indices)))[
                :count
            ]
        content_hash = _get_content_hash(row_id)

        def drop_copies(indices: Iterable[int]) -> Iterator[int]:
            return (index for index in indices if self._content_hashes[index] != content_hash)

        candidates = generator.sample(all_indices, count + 1) if is_random else all_indices
        indices = list(islice(drop_copies(candidates), count))
        return indices if len(indices) == count else generator.sample(list(drop_copies(all_indices)), count)

    def get_examples(self, indices: list[int], row_id: str, item: Row) -> list[Example]:
        """Return the examples at `indices`, with replacements for those that would reveal `item`'s answer.

        The result is shorter than `indices` if the pool has too few other questions.
        """
        if self.config.exclude_duplicates:
            indices = self._replace_duplicates(indices, row_id, item)
        return [self._load_example(index)[0] for index in indices]

    def _replace_duplicates(self, indices: list[int], row_id: str, item: Row) -> list[int]:
        question = _normalize_text(get_prompt(item))

        def is_distinct(index: int) -> bool:
            example, example_questions = self._load_example(index)
            if question not in example_questions:
                return True
            # A generic question, such as "Which statement is true?", is distinct if it shares no choice.
            choices, example_choices = _get_choices(item), _get_choices(example.item)
            return bool(choices and example_choices) and choices.isdisjoint(example_choices)

        distinct_indices = list(filter(is_distinct, indices))
        if missing_count := len(indices) - len(distinct_indices):
            unused_indices = sorted(set(range(len(self._all_rows))).difference(indices))
            if self.config.sampler == "random":
                Random(f"{self.config.seed}/{row_id}").shuffle(unused_indices)
            distinct_indices += islice(filter(is_distinct, unused_indices), missing_count)
        return distinct_indices

    def _load_example(self, index: int) -> tuple[Example, set[str]]:
        """Return the example at `index`, and its normalized question both as an example and as an item."""
        if index not in self._examples:
            number, (_, row) = (self._first_rows if index < len(self._first_rows) else self._all_rows)[index]
            example = call_for_row(self._pool, number, self._render_example, row)
            prompt = example.item.get(get_prompt_field(example.item), example.question)
            self._examples[index] = example, {_normalize_text(example.question), _normalize_text(prompt)}
        return self._examples[index]


def _get_content_hash(row_id: str) -> str:
    """Return the part of a row id that identical rows share."""
    return row_id.partition("-")[0]


def _normalize_text(text: Any) -> str:
    return "".join(str(text).casefold().split())


def _get_choices(item: Row) -> set[str]:
    choices = item.get("choices")
    return set(map(_normalize_text, choices)) if isinstance(choices, list) else set()
