"""`Webhook`: notifications as signed HTTP requests."""

import re
from datetime import UTC, datetime
from urllib.parse import urlsplit

import msgspec

from outlast.core.tree.notifications import Notification
from outlast.errors import OutlastError, UsageError

_REQUEST_SECONDS = 10


class Webhook:
    """An `on_waiting` that posts each notification as JSON, signed as Standard Webhooks specifies.

    The body has `type` (`outlast.pending` or `outlast.given_up`), `timestamp`, and the `Notification` as `data`. The
    header `webhook-id` is its id. Deliveries are recorded for each URL, so a new one gets all that is still pending.

    Args:
        url: Where to post. Only an answer with a 2xx status counts as a delivery, and no redirect is followed.
        secret: The key that the receiver verifies with: `whsec_` and then base64.
    """

    def __init__(self, url: str, secret: str) -> None:
        import standardwebhooks

        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except (ValueError, AttributeError):
            raise UsageError("A webhook's URL starts with http:// or https://, and then names a host.") from None
        try:
            if not re.fullmatch(r"(whsec_)?[A-Za-z0-9+/]{16,}={0,2}", secret):
                raise ValueError
            self._signer = standardwebhooks.Webhook(secret)
        except (ValueError, TypeError):
            raise UsageError(
                "A webhook's secret is whsec_ and then at least 16 characters of base64. "
                "Make one with: echo whsec_$(openssl rand -base64 32)"
            ) from None
        self.url, self._host = url, parts.hostname

    def __repr__(self) -> str:
        return f"<Webhook at {self._host}>"  # The rest of a URL is often a secret.

    def __call__(self, notification: Notification) -> None:
        import httpx2

        now = datetime.now(UTC)
        body = msgspec.json.encode({"type": f"outlast.{notification.kind}", "timestamp": now, "data": notification})
        headers = {
            "content-type": "application/json",
            "webhook-id": notification.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(notification.id, now, body.decode()),
        }
        with httpx2.stream("POST", self.url, content=body, headers=headers, timeout=_REQUEST_SECONDS) as response:
            if not response.is_success:
                raise OutlastError(f"{self._host} answered with status {response.status_code}.")
