-- What runners and pages need. Triggers keep it, in the writer's transaction, so it is right whichever release writes.

alter table outlast.sessions
    add format bigint not null default 1,  -- The highest that any line of the journal names.
    add updated timestamptz not null default now(),  -- When `rest` last changed. An open journal may have grown since.
    add runnable boolean not null default false,
    add wake_at timestamptz;

-- `rest` is JSON as the store encodes it, where a quotation mark inside a string is always escaped.
update outlast.sessions set
    runnable = coalesce(position('"runnable":true' in rest) > 0, false),
    updated = coalesce((select written from outlast.chunks where session_id = id order by stop desc limit 1), updated);

create function outlast.read_closing_line() returns trigger language plpgsql as $$
begin
    -- A release that does not set `outlast.format` reads only format 1, and reports any other as damage.
    if new.reason = 'damaged'
        and new.format > coalesce(nullif(current_setting('outlast.format', true), ''), '1')::bigint then
        new.rest := old.rest;
        new.reason := old.reason;
        new.settled := old.settled;
    end if;
    new.updated := now();
    new.runnable := coalesce(position('"runnable":true' in new.rest) > 0, false);
    new.wake_at := substring(encode(new.rest, 'escape') from '"wake_at":"([^"]*)"');
    return new;
end $$;
create trigger closing_line before insert or update of rest on outlast.sessions
for each row execute function outlast.read_closing_line();

-- Wraps a call of `outlast.append` whose lines name a format, and passes its answer on.
create function outlast.raise_format(mail boolean, journal text, new_format bigint)
returns boolean language plpgsql as $$
begin
    update outlast.sessions set format = new_format where id = journal and format < new_format and mail is not null;
    return mail;
end $$;

create index on outlast.sessions (id) where is_root and runnable;
create index on outlast.sessions (wake_at) where is_root and wake_at is not null;
create index on outlast.sessions (format) where is_root and format > 1;
create index on outlast.sessions (coalesce(agent, ''), state, format, updated, id) where is_root and state <> 'open';

-- How many roots are in each state but 'open'. A count is the sum of its rows: a writer changes a row that no other
-- has locked, or adds one, so that commits never queue here.
create table outlast.counts as
select coalesce(agent, '') as agent, state, format, count(*) as sessions from outlast.sessions
where is_root and state <> 'open' group by 1, 2, 3;

create function outlast.add_to_count(of_agent text, of_state text, of_format bigint, change bigint)
returns void language plpgsql as $$
begin
    update outlast.counts set sessions = sessions + change where ctid = (
        select ctid from outlast.counts where (agent, state, format) = (coalesce(of_agent, ''), of_state, of_format)
        limit 1 for update skip locked
    );
    if not found then
        insert into outlast.counts values (coalesce(of_agent, ''), of_state, of_format, change);
    end if;
end $$;

-- It runs once for a statement, as one transaction that updates a row for each of many sessions takes quadratic time.
create function outlast.keep_counts() returns trigger language plpgsql as $$
begin
    if tg_op <> 'INSERT' then
        perform outlast.add_to_count(agent, state, format, -count(*)) from old_rows
        where is_root and state <> 'open' group by agent, state, format;
    end if;
    if tg_op <> 'DELETE' then
        perform outlast.add_to_count(agent, state, format, count(*)) from new_rows
        where is_root and state <> 'open' group by agent, state, format;
    end if;
    return null;
end $$;
create trigger count_inserts after insert on outlast.sessions referencing new table as new_rows
execute function outlast.keep_counts();
create trigger count_updates after update on outlast.sessions referencing old table as old_rows new table as new_rows
execute function outlast.keep_counts();
create trigger count_deletes after delete on outlast.sessions referencing old table as old_rows
execute function outlast.keep_counts();
