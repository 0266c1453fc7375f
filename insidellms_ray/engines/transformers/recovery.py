"""Keeps one request's NaN or lack of memory from failing the others."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from insidellms_ray.engines.contract import Answers
from insidellms_ray.engines.prompt_encoder import NON_FINITE_MESSAGE
from insidellms_ray.engines.transformers.memory import is_out_of_memory, release_memory
from insidellms_ray.engines.transformers.paged_runner import release_idle_caches
from insidellms_ray.engines.transformers.runner import Runner
from insidellms_ray.errors import ItemError


def run_with_recovery[Job](
    runners: Sequence[Runner],
    run_jobs: Callable[[dict[int, Job], bool], Answers],
    jobs: dict[int, Job],
    count_tokens: Callable[[Job], int],
) -> Answers:
    """Yield the answers of `run_jobs(jobs, accept_new)`, which adds any job that it accepts to `jobs`.

    When memory runs out, the limits of `runners` are halved and the unanswered jobs start again. A job with
    NaN logits runs again alone: an attention mask does not stop a NaN, so it may have come from another job.
    """
    initial_limits = [runner.limits for runner in runners]
    nan_jobs: dict[int, Job] = {}

    def set_limits(limits: Sequence[Any]) -> None:
        for runner, runner_limits in zip(runners, limits, strict=True):
            runner.limits = runner_limits
            runner.reset()

    def try_jobs(current_jobs: dict[int, Job], is_alone: bool) -> Generator[Any, None, bool]:
        """Return False if memory ran out."""
        try:
            with closing(run_jobs(current_jobs, not is_alone)) as answers:  # type: ignore[type-var]
                for index, answer in answers:
                    job = current_jobs.pop(index, None)
                    if (
                        job
                        and not is_alone
                        and isinstance(answer, ItemError)
                        and str(answer) == NON_FINITE_MESSAGE
                    ):
                        nan_jobs[index] = job
                    else:
                        yield index, answer
        except BaseException as error:
            for runner in runners:  # Its scheduler still holds the interrupted sequences.
                runner.reset()
            if not (isinstance(error, RuntimeError | MemoryError) and is_out_of_memory(error)):
                raise
        else:
            return True
        release_idle_caches()
        release_memory()
        return False

    def run_alone(index: int, job: Job, limits: Sequence[Any]) -> Answers:
        set_limits([replace(runner.limits, max_draft_tokens=0) for runner in runners])
        if not (yield from try_jobs({index: job}, is_alone=True)):
            advice = "Shorten it, use a smaller dtype, or raise execution.gpus_per_worker."
            yield (
                index,
                ItemError(f"A request of {count_tokens(job)} tokens does not fit in memory. {advice}"),
            )
        set_limits(limits)

    while not (yield from try_jobs(jobs, is_alone=False)):
        if any(runner.limits != runner.limits.halve_sizes() for runner in runners):
            set_limits([runner.limits.halve_sizes() for runner in runners])
        elif jobs:
            index = max(jobs, key=lambda index: count_tokens(jobs[index]))
            yield from run_alone(index, jobs.pop(index), initial_limits)
        else:
            raise MemoryError("The worker ran out of memory with no request in progress.")
    for index, job in nan_jobs.items():
        yield from run_alone(index, job, [runner.limits for runner in runners])
