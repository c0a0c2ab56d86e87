-- All of this is derived from the folder. There are no migrations: a database made from other text is rebuilt.
-- Times are microseconds since 1970.

-- One row.
create table folder (
    token integer not null,  -- Tells this database from one that replaces it.
    stamp text,  -- The folder's, when its last known change was made.
    unexplained integer not null,  -- Counts the times that the stamp was wrong, until the journals are compared.
    notes_left integer not null  -- How many more notes writers may add before one of them catches up.
);
insert into folder values (random(), null, 1, 64);

-- The journals whose rows may be out of date.
create table notes (id text primary key) without rowid;

-- Every journal, as it was when it was last read.
create table journals (
    id text primary key,
    root_id text not null,
    size integer not null,
    modified integer not null,  -- In nanoseconds.
    inode integer not null,
    mail integer not null,
    locked integer not null,
    old_format integer not null
) without rowid;
create index old_formats on journals (id) where old_format;

-- Every root. It holds no text of the session, so a deletion has none to erase here.
create table sessions (
    id text primary key,
    state text not null,
    updated integer not null,
    agent text not null,
    created_by text,
    due integer,  -- When it is ready, which is long ago if it is runnable.
    unsettled integer not null,
    has_detail integer not null,
    summary blob not null  -- Without its `detail`.
) without rowid;
create index by_activity on sessions (updated);
create index by_state on sessions (state);
create index by_state_and_activity on sessions (state, updated);
create index by_agent_and_activity on sessions (agent, updated);
create index by_creator on sessions (created_by) where created_by is not null;
create index by_creator_and_activity on sessions (created_by, updated) where created_by is not null;
create index by_due on sessions (due) where due is not null;
create index unsettled on sessions (id) where unsettled;

create table counts (agent text, state text, sessions integer not null, primary key (agent, state)) without rowid;
create trigger count_insert after insert on sessions begin
    insert into counts values (new.agent, new.state, 1) on conflict (agent, state) do update set sessions = sessions + 1;
end;
create trigger count_delete after delete on sessions begin
    update counts set sessions = sessions - 1 where agent = old.agent and state = old.state;
end;

-- The ledger. `journal/ledger/rows.py` explains the columns. It holds no text of any session either.
-- Form of entries and bookmarks: 1. Raise this when their fields or their meaning change, so that they are rebuilt.

-- The journals that have changed since the ledger read them. Those in `notes` may have too.
create table unread (
    session_id text primary key,
    urgent_until integer,  -- Set if claims must read it, until it has been read at this size.
    has_calls integer not null default 0  -- Whether calls may be running in it, so that a death makes it urgent.
) without rowid;
create index urgent on unread (session_id) where urgent_until is not null;
create index with_calls on unread (session_id) where has_calls;

-- The processes that have made claims, until their death has been noticed.
create table processes (id text primary key) without rowid;

-- The present writer of a tree, once it has reserved anything.
create table claimants (root_id text primary key, writer text not null) without rowid;

create table bookmarks (session_id text primary key, ending text, bookmark text not null, withholds_in text);
create index withholding on bookmarks (withholds_in) where withholds_in is not null;

create table effects (
    number integer primary key,
    id text not null unique,
    entry text not null,
    tool text not null,
    root_id text not null,
    session_id text,
    state text,
    at integer,
    identity text,
    ended integer,
    given text,
    validated text,
    doubted integer,
    reserved integer not null,
    retained_in text,
    expires integer,
    words text
);
create index by_session on effects (session_id) where session_id is not null;
create index by_time on effects (at, id) where at is not null;
create index by_tool on effects (tool, at) where at is not null;
create index by_effect_state on effects (state, at) where at is not null;
create index by_identity on effects (identity, ended) where identity is not null;
create index by_given on effects (given, doubted) where given is not null;
create index by_validated on effects (validated, doubted) where validated is not null;
create index reserved on effects (root_id) where reserved;
create index by_doubt on effects (doubted) where doubted is not null;
create index by_tombstone on effects (retained_in) where retained_in is not null;
create index by_expiry on effects (expires) where expires is not null;

create virtual table search using fts5(words, content='', detail=none, columnsize=0, tokenize=ascii);
create trigger add_words after insert on effects when new.words is not null begin
    insert into search (rowid, words) values (new.number, new.words);
end;
create trigger remove_words after delete on effects when old.words is not null begin
    insert into search (search, rowid, words) values ('delete', old.number, old.words);
end;

create table charges (
    id text, counter text, tool text not null, at integer not null, amount integer not null, primary key (id, counter)
) without rowid;
create index by_counter on charges (counter, tool, at, id, amount);

-- The sum of the charges after `since`. It is `high` * 10^9 + `low`, in two parts so that it cannot overflow.
create table totals (
    counter text, tool text, span integer, since integer not null, high integer not null, low integer not null,
    primary key (counter, tool, span)
) without rowid;
create trigger charge after insert on charges begin
    update totals set high = high + new.amount / 1000000000, low = low + new.amount % 1000000000
    where counter = new.counter and tool = new.tool and since < new.at;
end;
create trigger refund after delete on charges begin
    update totals set high = high - old.amount / 1000000000, low = low - old.amount % 1000000000
    where counter = old.counter and tool = old.tool and since < old.at;
    delete from totals where counter = old.counter and tool = old.tool and high = 0 and low = 0;
end;

-- The open `effect` waits. One is `watched` unless its effect is known to stand as it says until that is next written.
create table holds (
    root_id text not null, session_id text, call text, question text not null, effect text not null, state text,
    watched integer not null default 1, primary key (session_id, call)
) without rowid;
create index holds_by_effect on holds (effect);
create index holds_by_question on holds (question);
create index watched on holds (session_id) where watched;
create trigger watch_holds after delete on effects begin
    update holds set watched = 1 where effect = old.id;
end;
