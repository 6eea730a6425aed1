"""HTTP APIs over an engine. A `Service` makes a request a `Job`, and a `Dispatcher` runs it.

`responses` and `anthropic` translate their requests to chat's, and give the job a `Writer`.
Only `ailia_py.server.web` knows HTTP; batch jobs use the rest as it is.
"""

from .dispatcher import Dispatcher
from .errors import ApiError, api_error
from .job import Job
from .service import CHAT_URL, COMPLETION_URL, MAX_BODY_BYTES, Service

__all__ = [
    "CHAT_URL",
    "COMPLETION_URL",
    "MAX_BODY_BYTES",
    "ApiError",
    "Dispatcher",
    "Job",
    "Service",
    "api_error",
]
