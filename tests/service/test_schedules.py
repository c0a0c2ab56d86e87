"""Schedules: when they fire, what they skip, and what a firing inherits."""

import asyncio
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from outlast import (
    Agent,
    Happened,
    Hooks,
    ModelError,
    NotHappened,
    OutcomeUnknown,
    Runner,
    Schedule,
    Session,
    ToolContext,
    UsageError,
    tool,
)
from outlast.errors import ToolError
from outlast.journal import open_store
from outlast.service.firings import list_schedules
from outlast.service.notifications import give_up
from outlast.service.timetable import Timetable
from outlast.testing import Clock, ScriptedModel
from tests.support.agents import call
from tests.support.depot import Depot
from tests.support.stores import eventually

MONDAY = datetime(2027, 3, 1, 8, tzinfo=UTC)
DAY, NEW_YORK = timedelta(days=1), ZoneInfo("America/New_York")


def id_on(day, time="090000"):
    return f"cron@agent@daily@202703{day:02}T{time}Z"


class Office:
    """An agent whose daily firing calls `report` once. `script` says what each call does after its effect."""

    def __init__(self, store, clock, *script, **options):
        self.store, self.clock, self.ledger, script = open_store(store), clock, [], list(script)

        async def report(ctx: ToolContext) -> str:
            self.ledger.append(ctx.context["schedule"]["at"][:16])
            if script and script.pop(0) == "lost":
                raise OutcomeUnknown("no reply")
            return "Sent."

        @tool(resumable=True)
        async def nap(ctx: ToolContext) -> str:
            await ctx.sleep("nap", timedelta(hours=30))
            return "Awake."

        self.tools, self.replies = [tool(report, **options), nap], [[call("report")], "Done."]
        self.deploy()

    def deploy(self, cron="0 9 * * *"):
        """As a new process would."""
        schedule = Schedule("daily", cron, "Report.", context={"team": "ops"})
        self.agent = Agent(ScriptedModel(self.replies), tools=self.tools, schedules=[schedule])
        self.timetable = Timetable(self.store, [self.agent])

    async def at(self, day, hour=9, run=True):
        """Move to a day of March, fire what is due, and run what is ready."""
        self.clock.advance(MONDAY.replace(day=day, hour=hour))
        await self.timetable.fire_due()
        for summary in await self.store.summaries() if run else ():
            if summary.is_ready(self.clock.now()):
                await self.agent.session(summary.id, store=self.store).resume()

    def session(self, day):
        return self.agent.session(id_on(day), store=self.store)

    async def recent(self):
        [status] = await list_schedules(self.store, recent=9)
        return [(firing.at.day, firing.skipped or firing.summary.state) for firing in status.recent]


@pytest.fixture
def clock():
    with Clock(MONDAY) as clock:
        yield clock


@pytest.mark.slow
async def test_any_number_of_runners_and_restarts_fire_it_once(any_store, clock):
    office = Office(any_store, clock)
    for day in (1, 2):
        async with Runner(office.agent, store=any_store), Runner(office.agent, store=any_store):
            clock.advance(MONDAY.replace(day=day, hour=9))

            async def done(day=day):
                return (day, "completed") in await office.recent()

            await eventually(done)
    assert office.ledger == ["2027-03-01T09:00", "2027-03-02T09:00"]
    assert [summary.id for summary in await office.store.summaries()] == [id_on(1, "080000"), id_on(1), id_on(2)]
    assert (await office.session(2).context())["team"] == "ops"


async def test_runners_that_race_make_one_firing(any_store, clock):
    office = Office(any_store, clock)
    timetables = [Timetable(open_store(any_store), [office.agent]) for _ in range(4)]
    for hour in (8, 9):
        clock.advance(MONDAY.replace(hour=hour))
        await asyncio.gather(*(timetable.fire_due() for timetable in timetables))
    await office.at(1)
    assert office.ledger == ["2027-03-01T09:00"] and await office.recent() == [(1, "completed")]


@pytest.mark.parametrize("restart", [False, True], ids=["a-laptop-slept", "no-process-ran"])
async def test_only_the_newest_missed_firing_runs(any_store, clock, restart):
    office = Office(any_store, clock)
    await office.at(1, 8)
    clock.advance(4 * DAY)
    if restart:
        office.deploy()
    await office.at(5, 8)
    assert office.ledger == ["2027-03-04T09:00"]


async def test_a_new_or_changed_schedule_has_missed_none(tmp_path, clock):
    clock.advance(MONDAY.replace(hour=15))
    office = Office(tmp_path, clock)
    await office.at(1, 15)
    await office.at(2, 15)
    office.deploy("0 14 * * *")
    await office.at(2, 16)
    await office.at(3, 14)
    assert office.ledger == ["2027-03-02T09:00", "2027-03-03T14:00"]


async def test_a_firing_that_would_overlap_is_skipped_visibly(any_store, clock, caplog):
    office = Office(any_store, clock)
    office.replies[0] = [call("nap")]
    office.deploy()
    for day, hour in (1, 8), (1, 9), (2, 9), (2, 16):
        await office.at(day, hour)
    await office.session(1).resume()
    await office.at(3, run=False)
    await office.at(4, run=False)
    assert await office.recent() == [
        (4, f"{id_on(3)} had not finished (idle)"),
        (3, "idle"),
        (2, f"{id_on(1)} had not finished (waiting)"),
        (1, "completed"),
    ]
    assert f"The firing {id_on(2)} is skipped" in caplog.text


@pytest.mark.parametrize("fails_in", ["model", "deps"])
async def test_a_firing_that_was_given_up_makes_way_and_never_runs_late(any_store, clock, fails_in):
    broken, reported = {"2027-03-01", "2027-03-02"}, []

    def reply(request):
        if fails_in == "model" and request.instructions[:10] in broken:
            raise ModelError("The provider refuses this request.")
        reported.append(request.instructions[:10])
        return "Reported."

    def deps_from(context):
        if fails_in == "deps" and context["schedule"]["at"][:10] in broken:
            raise UsageError("The database has no such account.")

    agent = Agent(
        ScriptedModel([reply]),
        instructions=lambda ctx: ctx.context["schedule"]["at"],
        deps_from=deps_from,
        hooks=Hooks(input=lambda ctx, text: None),  # It needs the deps before the turn begins.
        schedules=[Schedule("daily", "0 9 * * *", "Report.")],
    )
    async with Runner(agent, store=any_store):
        for day in (1, 2):
            clock.advance(MONDAY.replace(day=day, hour=9))
            await eventually(lambda day=day: open_store(any_store).summary(id_on(day)))
            await eventually(lambda day=day: has_given_up(any_store, day))
        clock.advance(DAY)
        await eventually(lambda: reported)
    broken.clear()
    for day in (1, 2):
        await agent.session(id_on(day), store=any_store).resume()
    assert reported == ["2027-03-03"]


async def has_given_up(store, day):
    return "gave_up" in [event.type async for event in Session(id_on(day), store=store).events()]


@pytest.mark.parametrize("given_up", [False, True])
async def test_a_failed_firing_is_waited_for_until_it_is_given_up_and_then_passes_on_its_doubt(
    tmp_path, clock, given_up
):
    def refuse(request):
        raise ModelError("The provider refuses this request.")

    office = Office(tmp_path, clock, "lost")
    office.replies[1] = refuse
    office.deploy()
    await office.at(1, 8)
    with pytest.raises(ModelError):
        await office.at(1)
    if given_up:
        await give_up(office.store, id_on(1), "refused")
    await office.at(2, run=False)
    if given_up:
        assert (await office.session(2).resume()).pending[0].held.name == "report"
    expected = (
        [(2, "waiting"), (1, "cancelled")]
        if given_up
        else [(2, f"{id_on(1)} had not finished (failed)"), (1, "failed")]
    )
    assert (await office.recent(), office.ledger) == (expected, ["2027-03-01T09:00"])


async def test_a_firing_that_waits_for_a_person_stops_nothing(any_store, clock):
    office = Office(any_store, clock, approval=True)
    for day, hour in (1, 8), (1, 9), (2, 9), (3, 9):
        await office.at(day, hour)
    assert await office.recent() == [(3, "waiting"), (2, "waiting"), (1, "waiting")]
    clock.advance(60)
    await office.session(1).approve((await office.session(1).pending())[0].id)
    await office.at(4, run=False)  # Now the oldest has work to do.
    assert (await office.recent())[0] == (4, f"{id_on(1)} had not finished (waiting)")


@pytest.mark.parametrize("resolved_in", [1, 3], ids=["where-it-arose", "in-the-newest"])
async def test_a_doubt_is_inherited_until_it_is_resolved(any_store, clock, resolved_in):
    office = Office(any_store, clock, "lost")
    for day, hour in (1, 8), (1, 9), (2, 9), (3, 9):
        await office.at(day, hour)
    [held] = await office.session(3).pending()
    assert (held.kind, held.session_id, held.held.name) == ("unknown_outcome", id_on(1), "report")
    assert office.ledger == ["2027-03-01T09:00"]
    session = office.session(resolved_in)
    await session.resolve((await session.pending())[0].id, Happened("Sent."))
    await office.at(3, 10)
    for day in (4, 5):
        await office.at(day)
    assert office.ledger == ["2027-03-01T09:00", "2027-03-04T09:00", "2027-03-05T09:00"]


async def test_a_doubt_that_is_resolved_while_its_firing_waits_is_no_longer_inherited(tmp_path, clock):
    office = Office(tmp_path, clock, "lost", if_interrupted="ask")
    for day, hour in (1, 8), (1, 9), (2, 9):
        await office.at(day, hour)
    await office.session(1).resolve((await office.session(1).pending())[0].id, Happened("Sent."))
    await office.at(2, 10)
    await office.at(3)
    assert office.ledger == ["2027-03-01T09:00", "2027-03-03T09:00"]


@pytest.mark.parametrize(("freed_in", "last"), [(1, 1), (1, 2), (2, 2)])
async def test_a_later_firing_goes_on_from_a_partly_done_call_that_was_freed(tmp_path, clock, freed_in, last):
    office, depot = Office(tmp_path, clock), Depot(tmp_path, bill=[ToolError()])

    @tool(resumable=True)
    async def ship(ctx: ToolContext) -> None:
        for name in "book", "bill":
            await ctx.step(name, depot.effect(name))

    office.tools, office.replies = [ship], [lambda _: [call("ship")] if clock.now().day in (1, 4, 5) else "No.", "Ok."]
    office.deploy()
    await office.at(1, 8)
    for day in range(1, 5):
        await office.at(day)
        if day == last:
            await office.session(freed_in).resolve((await office.session(freed_in).pending())[0].id, NotHappened())
    assert depot.ledger == ["book", "bill", "bill"]
    await office.at(5)
    assert depot.ledger[3:] == ["book", "bill"]


async def test_a_doubt_that_arises_late_in_an_older_firing_is_inherited(any_store, clock):
    office = Office(any_store, clock, "lost", approval=True)
    for day, hour in (1, 8), (1, 9), (2, 9), (2, 10):
        await office.at(day, hour)
    await office.session(1).approve((await office.session(1).pending())[0].id)
    await office.at(2, 11)
    await office.at(3, run=False)
    assert [(doubt.kind, doubt.session_id) for doubt in await office.session(3).pending()] == [
        ("unknown_outcome", id_on(1))
    ]


async def test_a_damaged_firing_puts_every_tool_in_doubt_and_a_deleted_one_does_not_fire_again(tmp_path, clock):
    office = Office(tmp_path, clock)
    for day, hour in (1, 8), (1, 9), (2, 9):
        await office.at(day, hour)
    await office.store.delete(id_on(2))
    office.deploy()
    await office.at(2, 10)
    await office.at(3)
    journal = tmp_path / f"{id_on(3)}.jsonl"
    journal.write_text(journal.read_text().replace('"type":"call_started"', "oops"))
    await office.at(4)
    assert [day[8:10] for day in office.ledger] == ["01", "02", "03"]
    assert [(doubt.tool, doubt.held.name) for doubt in await office.session(4).pending()] == [("*", "report")]


async def test_no_caller_can_make_a_firings_session(any_store, clock):
    office = Office(any_store, clock)
    await office.at(1, 8)
    source = office.agent.session("mine", store=any_store)
    await Agent(ScriptedModel(["Hello."])).run("Hi", session="mine", store=any_store)
    for make in (
        office.session(1).run("Mine."),
        office.session(1).send("Mine."),
        office.session(1).import_history([{"role": "user", "content": "Mine."}], format="anthropic"),
        source.fork((await source.checkpoints())[0], id_on(1)),
        office.agent.run("Mine.", session=id_on(1).upper(), store=any_store),
    ):
        with pytest.raises(UsageError, match="kept for a schedule"):
            await make
    await office.at(1)
    await Session(id_on(1), store=any_store).send("Once it exists, it takes messages.")
    assert len(office.ledger) == 1


async def test_the_list_finds_the_newest_of_many_and_needs_no_agent(tmp_path, clock):
    schedules = [Schedule("often", "* * * * *", "Go."), Schedule("paris", "0 9 * * *", "Go.", "Europe/Paris")]
    agent = Agent(ScriptedModel([]), schedules=schedules)
    assert [(s.name, s.recent) for s in await list_schedules(tmp_path, [agent])] == [("often", []), ("paris", [])]
    timetable = Timetable(open_store(tmp_path), [agent])
    for _ in range(140):
        await timetable.fire_due()
        clock.advance(60)
    clock.advance(20 * DAY)
    often, paris = await list_schedules(tmp_path, recent=2)
    assert [firing.at for firing in often.recent] == [MONDAY + timedelta(minutes=n) for n in (139, 138)]
    assert (paris.cron, paris.zone, paris.next) == ("0 9 * * *", "Europe/Paris", MONDAY + 21 * DAY)
    assert [status.next for status in await list_schedules(tmp_path, [Agent(ScriptedModel([]))])] == [None, None]


@pytest.mark.parametrize(
    ("cron", "day", "expected"),
    [
        ("30 1 * * *", (2027, 11, 7), ["Sun 01:30 EDT", "Mon 01:30 EST"]),  # The clocks go back.
        ("30 2 * * *", (2027, 3, 14), ["Sun 03:00 EDT", "Mon 02:30 EDT"]),  # They go forward.
        ("0 15 1 * * *", (2027, 11, 7), ["Sun 01:15 EDT", "Mon 01:15 EST"]),
        ("0 15 2 * * *", (2027, 3, 14), ["Sun 03:00 EDT", "Mon 02:15 EDT"]),
        ("0 */30 1 * * sun", (2027, 11, 7), ["Sun 01:00 EDT", "Sun 01:30 EDT", "Sun 01:00 EST", "Sun 01:30 EST"]),
        ("0 9 * * 1", (2027, 3, 7), ["Mon 09:00 EST"]),
    ],
)
def test_times_in_a_zone(cron, day, expected):
    schedule, start = Schedule("s", cron, "Go.", "America/New_York"), datetime(*day, tzinfo=NEW_YORK).astimezone(UTC)
    times = [start + timedelta(minutes=15 * n) for n in range(4 * 46)]
    due = [time for time in times if schedule.last_until(time) == time]
    assert [f"{time.astimezone(NEW_YORK):%a %H:%M %Z}" for time in due] == expected
    for time in times:
        assert schedule.last_until(time) <= time < schedule.next_after(time)
        assert schedule.next_after(schedule.last_until(time)) == schedule.next_after(time)


@pytest.mark.parametrize(("hour", "day", "minute"), [(1, (2027, 11, 7), "01:15"), (2, (2027, 3, 14), "03:00")])
def test_each_second_of_a_line_is_due_once_when_the_clocks_change(hour, day, minute):
    schedule = Schedule("s", f"10,40 15 {hour} * * *", "Go.", "America/New_York")
    first = schedule.next_after(datetime(*day, tzinfo=NEW_YORK))
    second = schedule.next_after(first)
    assert [f"{time.astimezone(NEW_YORK):%T %Z}" for time in (first, second)] == [f"{minute}:{s} EDT" for s in (10, 40)]
    assert schedule.next_after(second) > second + DAY - timedelta(hours=2)
    assert [schedule.last_until(first + timedelta(seconds=s)) for s in (0, 29, 30, 3600)] == [first] * 2 + [second] * 2


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"cron": "0 0 30 2 *"}, "not a cron line"),
        ({"cron": "daily"}, "not a cron line"),
        ({"cron": None}, "not a cron line"),
        ({"zone": "Mars/Olympus"}, "not a known time zone"),
        ({"zone": "../zone"}, "not a known time zone"),
        ({"name": "a@b"}, "1 to 40"),
        ({"prompt": " "}, "needs a prompt"),
        ({"context": {"schedule": 1}}, "without the key"),
        ({"context": {"a": object()}}, "cannot be stored as JSON"),
    ],
)
def test_a_bad_schedule_is_refused_at_once(changes, words):
    with pytest.raises(UsageError, match=words):
        Schedule(**{"name": "s", "cron": "0 9 * * *", "prompt": "Go."} | changes)


def test_an_agents_schedules_are_checked():
    schedule = Schedule("s", "0 9 * * *", "Go.")
    for given, words in ([schedule, schedule], "two schedules"), (schedule, "list of Schedule"), ("0 9", "list of"):
        with pytest.raises(UsageError, match=words):
            Agent(ScriptedModel([]), schedules=given)
