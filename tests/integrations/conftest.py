import pytest

from outlast import OutcomeUnknown


@pytest.fixture
def ledger():
    return []


@pytest.fixture
def charge(ledger):
    def charge(order: str) -> str:
        """Charge the customer."""
        ledger.append(order)
        return f"charged {order}"

    return charge


@pytest.fixture
def flaky(ledger):
    def charge(order: str) -> str:
        """Its first answer is lost."""
        ledger.append(order)
        if len(ledger) == 1:
            raise OutcomeUnknown("The connection was lost.")
        return f"charged {order}"

    return charge
