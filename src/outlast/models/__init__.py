"""Models: the protocol, and adapters for the providers' APIs. No SDK is imported before the first request.

The built-in models do these things with no setting:

- Prompt caching is on.
- Reasoning is recorded with the provider's signatures, so it survives a crash. It goes back only to the model that
  wrote it.
- A tool's schema is translated into what the provider accepts. A rule that has to be dropped moves into the
  description, and arguments are still validated against your original.
- Compatible servers differ in which fields they accept. A model object remembers which optional fields its server has
  refused, and leaves them out from then on.
- `size_limits` are the lowest figures in the provider's documentation.
- `Result.output` leaves out remarks such as "I'll search for that", and an opening `<think>` block. With an
  `output_type`, the JSON may stand in a code fence or among prose. If two values fit equally well, the model is asked
  again.
"""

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
