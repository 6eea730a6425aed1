"""Feeds jobs to the engine, first come first served."""

from queue import Empty, SimpleQueue

from ailia_py.engine import Engine

from .errors import api_error
from .job import Job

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
        self._inbox.put(job)

    def step(self, patience: float = 0) -> None:
        """Run the engine once. With nothing to do, wait that many seconds for a job."""
        try:
            if not self.jobs:
                self.jobs.append(self._inbox.get(timeout=patience))
        except Empty:
            return
        while not self._inbox.empty():
            self.jobs.append(self._inbox.get())
        self._admit()
        self._compute()
        self.jobs = [job for job in self.jobs if not job.done]

    def _admit(self) -> None:
        """A job stays out of the engine until it has a slot: submitting encodes its media."""
        for job in self.jobs:
            if job.abandoned:
                job.end(self.engine)
        free = self.engine.parallel - sum(len(job.running) for job in self.jobs)
        for job in self.jobs:
            try:
                if free and not job.done:
                    free -= job.start(self.engine, free)
            except Exception as error:
                job.end(self.engine, api_error(error, job.prompt_field))

    def _compute(self) -> None:
        active = [job for job in self.jobs if job.running]
        try:
            self.engine.step()
        except Exception as error:  # such as running out of memory, which has no one culprit
            failure = api_error(error)
            for job in active:
                job.end(self.engine, failure)
            return
        for job in active:
            try:
                job.collect(self.engine)
            except Exception as error:
                job.end(self.engine, api_error(error))
