"""Whether a request wants thought: each server has its own field for that."""

from .errors import ApiError
from .requests import ChatRequest

__all__ = ["NO_THOUGHT", "wants_thought"]

NO_THOUGHT = ("none", "minimal")  # as reasoning efforts


def wants_thought(request: ChatRequest, can_think: bool) -> bool | None:
    """None if `request` does not say. Efforts and budgets need a model that `can_think`."""
    options, effort, budget = request.chat_template_kwargs, request.effort, request.thinking_budget
    enabled = options.enable_thinking
    if enabled is None and isinstance(said := getattr(options, "thinking", None), bool):
        enabled = said  # the word of DeepSeek's and Granite's templates
    if effort is not None:
        if enabled not in (None, wanted := effort not in NO_THOUGHT):
            message = f"reasoning_effort is {effort!r}, but enable_thinking says the opposite"
            raise ApiError(message, "reasoning_effort")
        enabled = wanted and can_think
    return enabled if budget is None else budget > 0 and enabled is not False and can_think
