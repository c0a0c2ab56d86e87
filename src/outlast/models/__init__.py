"""Models: the protocol, and adapters for the providers' APIs. No SDK is imported before the first request."""

from outlast.errors import UsageError
from outlast.messages import SizeLimits
from outlast.models.anthropic import AnthropicModel
from outlast.models.base import BilledError, Model, Request, RequestTooLarge, ToolSpec
from outlast.models.google import GoogleModel
from outlast.models.openai_chat import OpenAIChatModel
from outlast.models.openai_responses import OpenAIResponsesModel
from outlast.models.prices import Prices

__all__ = [
    "AnthropicModel",
    "BilledError",
    "GoogleModel",
    "Model",
    "OpenAIChatModel",
    "OpenAIResponsesModel",
    "Prices",
    "Request",
    "RequestTooLarge",
    "SizeLimits",
    "ToolSpec",
]


def resolve_model(model: str | Model) -> Model:
    """The model that a string such as `anthropic:NAME` stands for."""
    if isinstance(model, Model):
        return model
    if isinstance(model, str):
        prefix, _, name = model.partition(":")
        for adapter in (AnthropicModel, OpenAIResponsesModel, OpenAIChatModel, GoogleModel):
            if prefix == adapter._prefix and name:
                return adapter(name)
    given = repr(model) if isinstance(model, str) else f"a {type(model).__name__}"
    forms = "'anthropic:NAME', 'openai:NAME', 'openai-chat:NAME', 'google:NAME'"
    raise UsageError(f"A model is {forms} or a Model object, not {given}.")
