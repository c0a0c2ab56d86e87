"""For `preload`: the frameworks, which take seconds to import."""

from tests.integrations.shop import warm_up

warm_up()
