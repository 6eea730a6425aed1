"""`/v1/audio/transcriptions`: a chat that asks a model to write down what it hears."""

import base64
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from pydantic import ConfigDict, Field
from python_multipart import create_form_parser
from python_multipart.multipart import Field as FormField
from python_multipart.multipart import File

from ailia_py.chat import Content, fold

from .choice import Delta
from .errors import ApiError
from .job import Job
from .requests import Object
from .service import CHAT_URL, Service
from .writer import Json, Writer

__all__ = ["FORM", "TRANSCRIPTION_URL", "TranscriptionRequest", "read_form", "transcribe"]

TRANSCRIPTION_URL = "/v1/audio/transcriptions"
FORM = "multipart/form-data"

MAX_PARTS = 64
# A model that repeats itself must not hold a slot for a whole context. Speech takes about 4 to 10.
_TOKENS_A_SECOND, _SPARE_TOKENS = 25, 128


class TranscriptionRequest(Object):
    model_config = ConfigDict(extra="allow", strict=False)  # a form's values are all text

    file: bytes = Field(description="A recording. Its bytes decide the format.")
    model: str = ""
    language: str = Field("", max_length=64, description="Such as `en`.")
    prompt: str = Field("", description="What was said before, or how names are spelled.")
    response_format: Literal["json", "text", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0)
    stream: bool = False


def read_form(body: bytes, content_type: str) -> dict[str, str | bytes]:
    """The fields of a multipart body, and its files as bytes. Nothing is written to a disk."""
    if not content_type.lower().startswith(FORM):
        raise ApiError(f"the body must be {FORM}, with the recording as `file`")
    form: dict[str, str | bytes] = {}
    names: list[str] = []

    def add(part: FormField | File) -> None:
        names.append(name := (part.field_name or b"").decode(errors="replace"))
        if len(names) > MAX_PARTS:
            raise ApiError(f"the body has more than {MAX_PARTS} parts")
        if name == "file" and name in form:
            raise ApiError("file is given twice; send one recording a request", name)
        if isinstance(part, File):
            part.file_object.seek(0)
        data = part.file_object.read() if isinstance(part, File) else part.value or b""
        if data or name == "file":  # a browser sends a blank input as an empty field
            form[name] = data if name == "file" else data.decode(errors="replace")

    try:
        headers = {"Content-Type": content_type.encode("latin-1")}
        parser = create_form_parser(headers, add, add, {"MAX_MEMORY_FILE_SIZE": math.inf})
        parser.write(body)
        parser.finalize()
    except ValueError as error:
        raise ApiError(f"the body is not valid {FORM}: {error}") from None
    return form


def transcribe(service: Service, form: dict[str, str | bytes]) -> Job:
    if not service.card()["capabilities"]["audio"]:
        message = f"{service.name} cannot hear; it needs a projector with an audio encoder"
        raise ApiError(message, "model", code="unsupported_value")
    for name in form.keys() & {"timestamp_granularities", "timestamp_granularities[]"}:
        raise ApiError(f"{name} is not supported", name, code="unsupported_parameter")
    request, ignored = service.read(TranscriptionRequest, form)
    writer = _Transcript(request)
    recording = {"data": base64.b64encode(request.file).decode()}
    parts = [
        {"type": "text", "text": _instruction(request)},
        {"type": "input_audio", "input_audio": recording},
    ]
    body = {
        "model": request.model,
        "messages": [{"role": "user", "content": parts}],
        "reasoning_effort": "none",
        "temperature": request.temperature,
        "stream": request.stream,
        # Speech repeats its words, whatever the server's defaults say.
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "repeat_penalty": 1,
    }
    try:
        job = service.job(CHAT_URL, body)
    except ApiError as error:
        raise writer.reworded(error) from None
    job.shape, job.ignored = writer, ignored
    job.max_tokens = _SPARE_TOKENS + math.ceil(_TOKENS_A_SECOND * _seconds(job))
    return job


def _instruction(request: TranscriptionRequest) -> str:
    language = "the language that is spoken"
    if request.language:
        language += f", which is {request.language!r}"
    context = f"This text gives context and spellings; do not repeat it:\n{request.prompt}\n\n"
    task = f"Transcribe this recording in {language}. Write the transcript and nothing else."
    return context + task if request.prompt else task


def _seconds(job: Job) -> float:
    [placed] = job.choices[0].prompt.media
    assert placed.media.kind == "audio"
    return placed.media.seconds


class _Transcript(Writer):
    def __init__(self, request: TranscriptionRequest) -> None:
        self._format, self._language = request.response_format, request.language
        if self._format == "text":
            self.media_type = "text/plain; charset=utf-8"

    def response(self, job: Job) -> Any:
        whole = self._whole(job)
        if self._format == "text":
            return whole["text"] + "\n"
        if self._format == "json":
            return whole
        language = self._language or "unknown"
        return {"task": "transcribe", "language": language, "duration": _seconds(job)} | {
            "text": whole["text"]
        }

    def events(self, job: Job, deltas: Sequence[Delta]) -> Iterable[Json]:
        texts = (
            each.text for delta in deltas for each in delta.events if isinstance(each, Content)
        )
        return [{"type": "transcript.text.delta", "delta": text} for text in texts]

    def last_events(self, job: Job) -> Iterable[Json | str]:
        return [{"type": "transcript.text.done", **self._whole(job)}, "[DONE]"]

    def reworded(self, error: ApiError) -> ApiError:
        if not (error.param or "").startswith("messages"):
            return error
        place, colon, cause = str(error).partition(": ")
        message = f"file: {cause}" if colon and place.startswith("messages") else str(error)
        return ApiError(message, "file", status=error.status, code=error.code)

    def _whole(self, job: Job) -> Json:
        """These responses have no field that could say that the text was cut off."""
        if (choice := job.choices[0]).finish == "length":
            cause = "the context is full" if choice.filled_context else "the model did not stop"
            message = f"the transcript is unfinished after {choice.tokens} tokens, as {cause}"
            code = "context_length_exceeded" if choice.filled_context else None
            raise ApiError(f"{message}; send shorter pieces", "file", code=code)
        counts = job.usage()
        usage = {
            "type": "tokens",
            "input_tokens": counts["prompt_tokens"],
            "output_tokens": counts["completion_tokens"],
            "total_tokens": counts["total_tokens"],
        }
        text = fold([event for delta in job.deltas for event in delta.events]).text
        return {"text": text, "usage": usage}
