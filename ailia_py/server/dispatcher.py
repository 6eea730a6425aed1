"""Feeds jobs to the engine, sharing its slots among them."""

from __future__ import annotations

from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from ailia_py.pauses import between_blocks

from .errors import api_error
from .job import Job

if TYPE_CHECKING:
    from ailia_py.engine import Engine

__all__ = ["Dispatcher"]


class Dispatcher:
    """Any thread may `add`. Only one may `step`, and it should be the one that loaded the model.

    A second thread that computes gets a second OpenMP team, and the two fight for the cores.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.jobs: list[Job] = []
        self._inbox: SimpleQueue[Job] = SimpleQueue()

    def add(self, job: Job) -> None:
        """Queue `job`. It is first looked at in the next `step`."""
        self._inbox.put(job)

    def step(self, patience: float = 0) -> None:
        """Run the engine once. With nothing to do, wait `patience` seconds for a job."""
        try:
            if not self.jobs:
                self.jobs.append(self._inbox.get(timeout=patience))
        except Empty:
            return
        self._admit()
        self._compute()
        self.jobs = [job for job in self.jobs if not job.done]

    def _serve_beside(self, encoding: Job) -> None:
        """A step for the others, while a job's image or recording is half encoded."""
        self._admit(encoding)
        if any(job.running for job in self.jobs if job is not encoding):
            self._compute(encoding)

    def _admit(self, encoding: Job | None = None) -> None:
        """Give each free slot to the job with the fewest replies running.

        A job stays out of the engine until it has a slot: submitting encodes its media. While one
        is `encoding`, its slot is kept for it, and other media waits.
        """
        while not self._inbox.empty():
            self.jobs.append(self._inbox.get())
        for job in self.jobs:
            if job.abandoned and not job.done and job is not encoding:
                job.end(self.engine)
        passed = {job for job in self.jobs if encoding and job.has_media}
        slots = self.engine.parallel - (encoding is not None)
        while sum(len(job.running) for job in self.jobs) < slots and (
            wanting := [job for job in self.jobs if job.wants_slot and job not in passed]
        ):
            job = min(wanting, key=lambda job: len(job.running))
            try:
                with between_blocks(partial(self._serve_beside, job)):
                    started = job.start(self.engine, 1)
            except Exception as error:
                job.end(self.engine, api_error(error, job.prompt_field))
                started = 0
            if started:  # to the back of the line, or it would win every tie
                self.jobs = [*(other for other in self.jobs if other is not job), job]
            else:
                passed.add(job)

    def _compute(self, encoding: Job | None = None) -> None:
        active = [job for job in self.jobs if job.running and job is not encoding]
        try:
            self.engine.step()
        except Exception as error:  # such as running out of memory, which has no one culprit
            failure = api_error(error)
            # Replies that were waiting for room in the cache had no part in the step.
            failed = [job for job in active if any(each.error for each in job.running.values())]
            for job in failed or active:
                job.end(self.engine, failure)
            return
        for job in active:
            try:
                job.collect(self.engine)
            except Exception as error:
                job.end(self.engine, api_error(error))
