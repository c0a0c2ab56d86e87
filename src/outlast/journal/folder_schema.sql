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
