"""A typed Python function as a tool: its schema, and the check of a model's arguments."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NewType

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from ailia_py.errors import InvalidInputError

__all__ = ["CallId", "ToolFunction"]

# A parameter of this type is hidden from the model, and is given the id of the call.
CallId = NewType("CallId", str)


class _Untitled(GenerateJsonSchema):
    """A title only repeats its parameter's name, and costs prompt tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class ToolFunction:
    """The docstring describes the tool; `Annotated[T, Field(...)]` describes a parameter."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function
        self._id_parameters: list[str] = []
        # Field names are ours, and parameters are aliases: pydantic reserves names such as `json`.
        self._parameter_of: dict[str, str] = {}
        try:
            self._model = self._arguments_model()
            schema = self._model.model_json_schema(schema_generator=_Untitled)
        except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise InvalidInputError(f"{name} cannot be a tool: {cause}") from error
        del schema["title"]
        described = function.func if isinstance(function, functools.partial) else function
        self.definition = {
            "type": "function",
            "function": {
                "name": name,
                "description": inspect.getdoc(described) or "",
                "parameters": schema,
            },
        }

    def arguments(self, text: str, call_id: str) -> dict[str, Any]:
        """Keyword arguments from a call's JSON. The error is worded for the model."""
        try:
            values = self._model.model_validate_json(text)
        except pydantic.ValidationError as error:
            faults = (
                f"{'.'.join(map(str, fault['loc'])) or 'arguments'}: {fault['msg']}"
                for fault in error.errors()
            )
            raise InvalidInputError(f"invalid arguments. {'; '.join(faults)}") from None
        given = {self._parameter_of[field]: value for field, value in values}
        return given | dict.fromkeys(self._id_parameters, call_id)

    def _arguments_model(self) -> type[pydantic.BaseModel]:
        fields: dict[str, Any] = {}
        # What a partial has bound is the program's choice, which the model must not replace.
        bound = self.function.keywords if isinstance(self.function, functools.partial) else {}
        for name, parameter in inspect.signature(self.function, eval_str=True).parameters.items():
            if name in bound:
                continue
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"its parameter {name} is {parameter.kind.description}")
            if parameter.annotation is parameter.empty:
                raise TypeError(f"its parameter {name} has no type annotation")
            if parameter.annotation in (CallId, CallId | None):
                self._id_parameters.append(name)
                continue
            field = f"parameter_{len(fields)}"
            self._parameter_of[field] = name
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[field] = Annotated[parameter.annotation, pydantic.Field(alias=name)], default
        config = pydantic.ConfigDict(extra="forbid")
        return pydantic.create_model("Arguments", __config__=config, **fields)
