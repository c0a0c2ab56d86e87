"""What a model's tokens cost."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from outlast.errors import UsageError


@dataclass(frozen=True)
class Prices:
    """US dollars for a million tokens. Cached tokens cost the same as other input unless they have a price."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for name, price in vars(self).items():
            if price is None and name.startswith("cache"):
                continue
            if isinstance(price, bool) or not isinstance(price, int | float) or not 0 <= price < math.inf:
                raise UsageError(f"The {name} price must be a number of dollars from 0, not {price!r}.")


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
            f"perhaps with 'cache_read' and 'cache_write'. It is {prices!r}."
        ) from None
