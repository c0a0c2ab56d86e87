"""What a model's tokens cost."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from outlast.errors import MissingExtra, UsageError
from outlast.messages import Usage


@dataclass(frozen=True)
class Prices:
    """US dollars for a million tokens. Cached tokens cost the same as other input unless they have a price."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    cache_write_1h: float | None = None
    """For what Anthropic keeps for an hour. The default is its rate: twice `input`."""

    def __post_init__(self) -> None:
        for name, price in vars(self).items():
            if price is None and name.startswith("cache"):
                continue
            if isinstance(price, bool) or not isinstance(price, int | float) or not 0 <= price < math.inf:
                raise UsageError(f"The {name} price must be a number of dollars from 0, not {price!r}.")

    def dollars(self, usage: Usage) -> float:
        read = self.input if self.cache_read is None else self.cache_read
        write = self.input if self.cache_write is None else self.cache_write
        write_1h = 2 * self.input if self.cache_write_1h is None else self.cache_write_1h
        for_an_hour = usage.cache_write_1h_tokens
        cached = usage.cache_read_tokens * read + (usage.cache_write_tokens - for_an_hour) * write
        cached += for_an_hour * write_1h
        uncached = max(usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens, 0)
        return (uncached * self.input + cached + usage.output_tokens * self.output) / 1e6


PricesArgument = Prices | Mapping[str, float] | bool | None


def checked_prices(prices: PricesArgument) -> Prices | bool | None:
    """A model's `prices=` argument, as `Model.prices` holds it."""
    if prices is None or isinstance(prices, Prices | bool):
        return prices
    try:
        return Prices(**prices)
    except TypeError:
        raise UsageError(
            "prices must be True, or dollars for a million tokens as in {'input': 3, 'output': 15}, "
            f"perhaps with 'cache_read', 'cache_write' and 'cache_write_1h'. It is {prices!r}."
        ) from None


def listed_dollars(model: str, usage: Usage) -> float | None:
    """The cost by the list that genai-prices ships, or None if the model is not in it. The first call is slow."""
    try:
        import genai_prices
    except ImportError as error:
        raise MissingExtra("prices") from error
    counts = genai_prices.Usage(
        input_tokens=max(usage.input_tokens, usage.cache_read_tokens + usage.cache_write_tokens),
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        cache_write_1h_tokens=usage.cache_write_1h_tokens,
    )
    protocol, _, name = model.partition(":")
    name = name or protocol
    # A protocol does not say who serves it, so the form of the name decides where the price is looked for.
    sellers = ["aws"] if re.match(r"(\w+\.)?anthropic\.", name) else [protocol.removesuffix("-chat"), None]
    for seller in ["openrouter", *sellers] if "/" in name else sellers:
        with suppress(LookupError):
            return float(genai_prices.calc_price(counts, name, provider_id=seller).total_price)
    return None
