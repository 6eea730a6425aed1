"""A job as a response object and its events."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from pydantic_core import from_json

from ailia_py.chat import CallStart, Content, Reasoning

from ..blocks import Block, BlockWriter
from ..choice import Delta, Scored
from ..errors import ApiError
from ..job import Job
from ..service import Service
from ..shapes import token_logprobs
from ..translation import Places
from ..writer import Json
from .tools import Callee

__all__ = ["ResponseWriter"]

_FAILURES = {400: "invalid_prompt", 500: "server_error"}


class ResponseWriter(BlockWriter):
    """`echo` is what a response repeats of its request. `keep` gets the response when it ends."""

    def __init__(
        self,
        service: Service,
        places: Places,
        echo: Json,
        callees: Mapping[str, Callee],
        keep: Callable[[Json], None] | None,
    ) -> None:
        super().__init__(places)
        self._tokenizer, self._callees, self._keep = service.engine.model.tokenizer, callees, keep
        self._as_summary = echo["reasoning"]["summary"] is not None  # all that Codex shows
        self._numbers = itertools.count()
        self._output: list[Json] = []  # the items that are done
        self._response: Json = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": service.name,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **echo,
        }

    def events(self, job: Job, deltas: Sequence[Delta]) -> Iterator[Json]:
        yield from self._begin_once(job)
        yield from super().events(job, deltas)

    def keep_alive(self, job: Job) -> Iterator[Json]:
        yield from self._begin_once(job)
        yield self._event("in_progress", response=self._response)

    def error_events(self, error: ApiError) -> Iterator[Json]:
        """The SDKs raise on an `error` inside an event, and Codex reads `response.failed`."""
        if not self._begun:
            yield self._event("created", response=self._response)
        cause = {"code": error.code or _FAILURES.get(error.status), "message": str(error)}
        nested = error.body()["error"] | cause
        yield self._event("", param=error.param, error=nested, **cause) | {"type": "error"}
        self._settle("failed", error=cause)
        yield self._event("failed", response=self._response)

    def client_left(self) -> None:
        """It may have seen an item's id, and refer to that in its next request."""
        if self._blocks and self._response["status"] == "in_progress":
            self._settle("cancelled")

    def _begin(self, job: Job) -> Iterator[Json]:
        sampling = job.choices[0].sampling
        self._response |= {"temperature": sampling.temperature, "top_p": sampling.top_p}
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def _open(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        empty: Json = {key: [] for key in ("content", "summary") if key in item}
        yield self._event("output_item.added", output_index=block.index, item=item | empty)
        if not isinstance(block.first, CallStart):
            yield self._part_event(block, "added")

    def _grow(self, block: Block, text: str, scored: Sequence[Scored]) -> Iterator[Json]:
        if not isinstance(block.first, CallStart):
            yield self._text_event(block, "delta", scored, delta=text)
        elif not self._callee(block).custom:
            yield self._item_event(block, "function_call_arguments.delta", delta=text)

    def _close(self, block: Block, complete: bool) -> Iterator[Json]:
        self._output.append(item := self._item(block, "completed" if complete else "incomplete"))
        if not isinstance(block.first, CallStart):
            yield self._text_event(block, "done", block.scored, text=block.text)
            yield self._part_event(block, "done")
        elif self._callee(block).custom:
            yield self._item_event(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._item_event(block, "custom_tool_call_input.done", input=item["input"])
        else:
            call = {"name": item["name"], "arguments": item["arguments"]}
            yield self._item_event(block, "function_call_arguments.done", **call)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _end(self, job: Job) -> Iterator[Json]:
        [choice] = job.choices
        usage = {
            "input_tokens": len(choice.prompt.ids),
            "input_tokens_details": {
                "cached_tokens": choice.usage.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": choice.tokens,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": len(choice.prompt.ids) + choice.tokens,
        }
        if choice.finish == "length":
            details = {"reason": "max_output_tokens"}
            self._settle("incomplete", usage=usage, incomplete_details=details)
        else:
            self._settle("completed", usage=usage, completed_at=int(time.time()))
        yield self._event(self._response["status"], response=self._response)

    def _whole(self, job: Job) -> Json:
        return self._response

    def _settle(self, status: str, **fields: object) -> None:
        cut_off = [self._item(block, "incomplete") for block in self._blocks[len(self._output) :]]
        self._response = self._response | fields
        self._response |= {"status": status, "output": self._output + cut_off}
        if self._keep:
            self._keep(self._response)

    def _item(self, block: Block, status: str) -> Json:
        head = {"id": self._id(block), "status": status}
        if isinstance(block.first, Content):
            return {"type": "message", **head, "role": "assistant", "content": [self._part(block)]}
        if isinstance(block.first, Reasoning):
            key = "summary" if self._as_summary else "content"
            return {"type": "reasoning", **head, "summary": [], key: [self._part(block)]}
        name, namespace, custom = self._callee(block)
        head |= {"call_id": f"call_{self._key}{block.index}", "name": name}
        head |= {"namespace": namespace} if namespace else {}
        if custom:
            arguments = from_json(block.text or "{}", allow_partial="trailing-strings")
            return {"type": "custom_tool_call", **head, "input": arguments.get("input", "")}
        return {"type": "function_call", **head, "arguments": block.text}

    def _part(self, block: Block) -> Json:
        if isinstance(block.first, Content):
            scores = token_logprobs(self._tokenizer, block.scored)
            part = {"type": "output_text", "text": block.text}
            return part | {"annotations": [], "logprobs": scores}
        kind = "summary_text" if self._as_summary else "reasoning_text"
        return {"type": kind, "text": block.text}

    def _id(self, block: Block) -> str:
        if isinstance(block.first, CallStart):
            prefix = "ctc" if self._callee(block).custom else "fc"
        else:
            prefix = "msg" if isinstance(block.first, Content) else "rs"
        return f"{prefix}_{self._key}{block.index}"

    def _callee(self, block: Block) -> Callee:
        assert isinstance(block.first, CallStart)
        return self._callees.get(block.first.name) or Callee(block.first.name)

    def _part_event(self, block: Block, stage: str) -> Json:
        part = self._part(block)
        if part["type"] == "summary_text":
            name = f"reasoning_summary_part.{stage}"
            return self._item_event(block, name, summary_index=0, part=part)
        return self._item_event(block, f"content_part.{stage}", content_index=0, part=part)

    def _text_event(self, block: Block, stage: str, scored: Sequence[Scored], **text: str) -> Json:
        if isinstance(block.first, Content):
            fields = {"content_index": 0, "logprobs": token_logprobs(self._tokenizer, scored)}
            return self._item_event(block, f"output_text.{stage}", **text, **fields)
        if self._as_summary:
            name = f"reasoning_summary_text.{stage}"
            return self._item_event(block, name, summary_index=0, **text)
        return self._item_event(block, f"reasoning_text.{stage}", content_index=0, **text)

    def _item_event(self, block: Block, name: str, /, **fields: object) -> Json:
        return self._event(name, item_id=self._id(block), output_index=block.index, **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
