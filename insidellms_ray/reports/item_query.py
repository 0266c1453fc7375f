"""Filters the rows of a local output directory with DuckDB, for the viewer."""

import glob
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from insidellms_ray.errors import ConfigError
from insidellms_ray.reports.examples import OUTCOMES, get_best_score
from insidellms_ray.store.parts import RunParts
from insidellms_ray.store.results import Results
from insidellms_ray.store.scores import RunScore

_CACHE_LIMIT = "1GB"
_ITEMS_QUERY = """
    SELECT run, task, "index", item_id, score,
        CASE WHEN status != 'success' THEN 0
            WHEN abs(score - best_score) = 1 THEN 1
            WHEN score > 0 AND score < 1 AND best_score IS NOT NULL THEN 2
            WHEN score = best_score THEN 3
            ELSE 4 END AS outcome,
        list_contains([entry.finish_reason FOR entry IN calls], 'length') AS is_truncated,
        input, output, error, prompts, replies, [entry.reasoning FOR entry IN calls] AS reasoning
    FROM read_parquet({paths}, filename = true, hive_partitioning = false) JOIN parts USING (filename)
"""
"""`outcome` is an index into OUTCOMES."""
_CACHE_QUERY = """
    SELECT * REPLACE (
        [text FOR text IN prompts IF contains(input, text) IS NOT true] AS prompts,
        [text FOR text IN replies IF contains(output, text) IS NOT true] AS replies
    ) FROM ({items})
"""
"""To save memory, the cache omits the prompts and replies that `input` and `output` contain."""


@dataclass(frozen=True)
class ItemFilter:
    """The viewer's query parameters. An empty value matches every row."""

    model: str = ""
    task: str = ""
    """The name of a task or a group."""
    outcome: str = ""
    truncated: str = ""
    """`yes` or `no`."""
    text: str = ""
    """A literal substring, in any letter case."""
    other_model: str = ""
    """A second model, whose row is paired with that of `model`."""
    other_outcome: str = ""
    """One of OUTCOMES, or `different` for a score or an outcome other than that of `model`."""


class ItemQuery:
    """Queries over `results.runs`. DuckDB can open their parts and no other file, and writes none."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self._last_matches: dict[ItemFilter, NDArray[np.int64]] = {}
        self._paths = [list_contained_parts(results, run) for run in results.runs]
        self._connection = self._create_database()
        self._cache: duckdb.DuckDBPyConnection | None = None

    def fill_cache(self) -> None:
        """Keep the filtered columns in memory if they fit, since decompression takes most of a text search.

        Queries on other threads read the parts until it has finished.
        """
        with suppress(duckdb.Error):  # Queries on the parts report any fault other than the memory limit.
            connection = self._create_database()
            connection.execute(f"SET threads = 1; SET memory_limit = '{_CACHE_LIMIT}'")
            items = self._select_parts(range(len(self._paths)))
            connection.execute(f"CREATE TABLE items AS {_CACHE_QUERY.format(items=items)}")
            connection.execute("RESET threads; RESET memory_limit")
            self._cache = connection

    def find_matches(self, item_filter: ItemFilter) -> NDArray[np.int64]:
        """Return a (run index, item index, outcome) for each matching row and model: shape (matches, models, 3)."""
        if (matches := self._last_matches.get(item_filter)) is None:
            matches = self._run_query(item_filter)
            self._last_matches = {item_filter: matches}  # The next request is usually for another page.
        return matches

    def _create_database(self) -> duckdb.DuckDBPyConnection:
        """Return a new in-memory database, with a table that maps each part to its run."""
        settings: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": "",
        }
        connection, root = duckdb.connect(config=settings), f"{self.results.directory.root}/"
        rows = [
            f"({_format_sql_literal(path)}, {index}, {_format_sql_literal(run.probe)}, "
            f"{_format_sql_literal(get_best_score(run))})"
            for index, run in enumerate(self.results.runs)
            for path in self._paths[index]
        ]
        connection.execute(f"""
            SET allowed_directories = [{_format_sql_literal(root)}, {_format_sql_literal(glob.escape(root))}];
            SET enable_external_access = false;
            SET parquet_metadata_cache = true;
            CREATE TABLE parts (filename VARCHAR, run INTEGER, task VARCHAR, best_score DOUBLE);
            {f"INSERT INTO parts VALUES {', '.join(rows)}" if rows else ""}
        """)
        return connection

    def _select_parts(self, run_indexes: Iterable[int]) -> str:
        paths = (
            _format_sql_literal(glob.escape(path)) for index in run_indexes for path in self._paths[index]
        )
        return _ITEMS_QUERY.format(paths=f"[{', '.join(paths)}]")

    def _run_query(self, item_filter: ItemFilter) -> NDArray[np.int64]:
        models = [item_filter.model, *filter(None, [item_filter.other_model])]
        cache, conditions, sides = self._cache, ["true"], {}
        if item_filter.truncated:
            conditions.append(f"is_truncated = {item_filter.truncated == 'yes'}")
        if item_filter.text:
            conditions.append(_build_text_condition(item_filter.text))
        for side, model in zip("ab", models, strict=False):
            run_indexes = [
                index
                for index, run in enumerate(self.results.runs)
                if self._paths[index]
                and model in ("", run.model)
                and item_filter.task in ("", run.probe, run.group)
            ]
            if not run_indexes:
                return np.empty((0, len(models), 3), np.int64)
            rows = f"items WHERE run IN {run_indexes}" if cache else f"({self._select_parts(run_indexes)})"
            sides[side] = f"SELECT *, {' AND '.join(conditions)} AS is_match FROM {rows}"

        source, filters = f"({sides['a']}) a", ["a.is_match"]
        if item_filter.other_model:
            # The nth rows with one id are a pair, as in `diff`.
            occurrence = 'row_number() OVER (PARTITION BY run, item_id ORDER BY "index") AS occurrence'
            source = " JOIN ".join(
                f"(SELECT *, {occurrence} FROM ({rows})) {side}" for side, rows in sides.items()
            )
            source, filters = f"{source} USING (task, item_id, occurrence)", ["(a.is_match OR b.is_match)"]
        for side, outcome in zip(sides, (item_filter.outcome, item_filter.other_outcome), strict=False):
            if outcome == "different":
                filters.append("(a.outcome != b.outcome OR a.score IS DISTINCT FROM b.score)")
            elif outcome:
                filters.append(f"{side}.outcome = {OUTCOMES.index(outcome)}")
        columns = ", ".join(f'{side}.run, {side}."index", {side}.outcome' for side in sides)
        with (cache or self._connection).cursor() as cursor:
            query = f"SELECT {columns} FROM {source} WHERE {' AND '.join(filters)} ORDER BY 1, 2"
            matches = cursor.execute(query).fetchnumpy()
        return np.column_stack(list(matches.values())).reshape(-1, len(models), 3)


def list_contained_parts(results: Results, run: RunScore) -> list[str]:
    """Return the paths of the parts of `run`. Raises ConfigError if a link puts one outside the directory."""
    directory = results.directory
    paths = list(map(directory.get_path, RunParts(directory, str(run.run_id)).list_paths()))
    for path in paths:
        if not Path(path).resolve().is_relative_to(directory.root):
            raise ConfigError(f"{path} is a link that leaves {directory.root}. Replace it with a copy.")
    return paths


def _build_text_condition(text: str) -> str:
    """Return the SQL condition that a row contains `text` in any letter case. It copies no column."""
    arguments = f"{_format_sql_literal(text)}, 'il'"
    conditions = [f"regexp_matches({column}, {arguments})" for column in ("input", "output", "error")]
    conditions += [
        f"list_contains([regexp_matches(text, {arguments}) FOR text IN {column}], true)"
        for column in ("prompts", "replies", "reasoning")
    ]
    return f"({' OR '.join(conditions)})"


def _format_sql_literal(value: str | int | None) -> str:
    """Return `value` as an SQL constant. Binding it as a parameter would spend 0.3 s on importing pandas."""
    return "NULL" if value is None else f"decode(from_hex('{str(value).encode(errors='replace').hex()}'))"
