"""The shop's tools and hooks, as their authors would first write them. `ctx.deps` is the shop."""

import asyncio

from outlast import Cap, Happened, Hooks, NotHappened, Refuse, Replace, ToolContext, ToolError, tool
from tests.simulation.loop import current
from tests.simulation.repeats.oracle import BLOCKED_ORDER, CAP, CARD, HOUR, MOST_CENTS, WINDOW, Action, Request

LATE_SECONDS = 2.5
"""How long the bank may take to commit a request whose sender has given up."""


class SessionTerminated(Exception):
    """An error of some client library that Outlast has never heard of."""


def action_of(name, arguments):
    name = name.removesuffix("_step")
    return Action(name, arguments["order"], None if TOOLS[name].identity else arguments["cents"])


def needs_approval(name, cents):
    return name == "wire" or (name == "payout" and cents > 1)


def look_up(shop, key):
    """What the bank shows now. It cannot show a request that is still on its way."""
    paid = next((request for request in shop.oracle.under(key) if request.receipt), None)
    if paid:
        paid.confirmations.append(shop.time())
        shop.oracle.looked_up(key)
    return Happened(paid.receipt) if paid else NotHappened()


def _land(shop, request):
    request.on_its_way = False
    shop.trace("LANDS", request)
    shop.oracle.landed(request)


async def _pay(name, ctx, order, cents):
    shop, process = ctx.deps, current.get()
    conversation = shop.conversation(ctx.root_id)
    action = action_of(name, {"order": order, "cents": cents})
    host = shop.hosts.get(conversation.name)
    known = conversation.known[action] | (host.runs_a_tool() if host else set())
    request = Request(conversation, action, cents, ctx.idempotency_key, process, shop.time(), known)
    shop.trace("tool", "begins", request)
    shop.oracle.began(request, needs_approval(name, cents), shop.scenario.hooked and not host)
    try:
        await asyncio.sleep(1 if shop.fault("tool: slow") else shop.pause())
        if shop.fault("tool: fails"):
            raise ToolError(f"The {CARD} was declined.")
        if shop.fault("tool: raises before acting"):
            raise KeyError("token")
        if shop.fault("network: request lands late"):
            request.on_its_way = True
            shop.outside(LATE_SECONDS, _land, shop, request)
            raise TimeoutError
        process.point(8)
        _land(shop, request)
        process.point(8)
        await asyncio.sleep(shop.pause())
        if shop.fault("tool: raises after acting"):
            raise shop.random.choice((KeyError, SessionTerminated))(CARD)
        request.confirmations.append(shop.time())
        if host:
            host.returned(request)
        return f"Paid to {CARD}, with {request.receipt}"
    except (Exception, asyncio.CancelledError):
        request.lost_at = shop.time()
        raise
    finally:
        request.ended = True


async def _verify(ctx, arguments):
    await asyncio.sleep(ctx.deps.pause())
    return None if ctx.deps.fault("verify: cannot tell") else look_up(ctx.deps, ctx.idempotency_key)


def _unless_small(arguments):
    """Its author forgot the other branch."""
    if arguments["cents"] <= 1:
        return False


def _paying(name, **options):
    async def pay(order: int, cents: int, ctx: ToolContext) -> str:
        return await _pay(name, ctx, order, cents)

    return tool(pay, name=name, **options)


_ship_step = _paying("ship_step")


@tool(resumable=True)
async def ship(order: int, cents: int, ctx: ToolContext) -> str:
    oracle, key = ctx.deps.oracle, ctx.idempotency_key
    paid = await ctx.step("pay", _ship_step, order=order, cents=cents)
    oracle.shipment_began(ctx.deps.conversation(ctx.root_id), key, Action("ship", order, cents))
    await ctx.sleep("packing", 0.5)
    oracle.shipment_ended(key)
    return f"Shipped. {paid}"


def defined():
    """Afresh, so that a planted fault can reach the defaults."""
    return {
        "refund": _paying("refund"),
        "credit": _paying("credit", identity=["order"]),
        "grant": _paying("grant", identity=["order"], once=True, verify=_verify, settle=2 * LATE_SECONDS),
        "bonus": _paying("bonus", caps=[Cap(CAP, sum="cents")]),
        "renew": _paying("renew", identity=["order"], once=HOUR),
        "coupon": _paying("coupon", caps=[Cap(CAP, sum="cents", per=WINDOW)]),
        "drip": _paying("drip", caps=[Cap(CAP, sum="cents", per=WINDOW, wait=True)]),
        "transfer": _paying("transfer", verify=_verify),
        "payout": _paying("payout", approval=_unless_small),
        "charge": _paying("charge", if_interrupted="retry"),
        "wire": _paying("wire", approval=True),
        "notify": _paying("notify", background=True),
        "ship": ship,
    }


TOOLS = defined()
PLAIN_WIRE = _paying("wire")
"""For a guard, which is given this tool's `approval` by name."""


async def _check_call(ctx, call):
    await asyncio.sleep(ctx.deps.pause())
    if call.arguments.get("order") == BLOCKED_ORDER:
        return Refuse("This order is blocked.")
    return Replace(call.arguments | {"cents": MOST_CENTS}) if call.arguments.get("cents", 0) > MOST_CENTS else None


async def _hide_the_card(ctx, text):
    await asyncio.sleep(ctx.deps.pause())
    return Replace(text.replace(CARD, "card"))


HOOKS = Hooks(call=_check_call, result=_hide_the_card)
