-- Earlier releases refuse the schema from here on, so nothing needs to allow for their workers any more.

-- The first release's workers took a newer format for damage, and gave up. Those sessions get another try.
select outlast.wake(id) from outlast.sessions
where given_up is not null and given_up_format = 1 and (format > 1 or reason = 'damaged');
drop trigger who_gave_up on outlast.sessions;
drop function outlast.note_who_gave_up();
alter table outlast.sessions drop given_up_format;

-- A new journal starts in format 3, and lists look only for those above it.
alter table outlast.sessions alter format set default 3;
drop index outlast.sessions_format_idx;
create index on outlast.sessions (format) where is_root and format > 3;

-- The server would compile a generated column's function again for every update of the row.
alter table outlast.sessions alter agent drop expression;

-- This no longer asks a connection's setting which format its release reads. A newer format comes with a migration.
create or replace function outlast.read_closing_line() returns trigger language plpgsql as $$
begin
    if new.reason = 'damaged' and new.format > 3 then  -- It is only too new to read.
        new.rest := old.rest;
        new.reason := old.reason;
        new.settled := old.settled;
    end if;
    if new.head is distinct from old.head then
        new.agent := outlast.agent_of(new.head);
    end if;
    new.updated := now();
    new.runnable := coalesce(position('"runnable":true' in new.rest) > 0, false);
    new.wake_at := substring(encode(new.rest, 'escape') from '"wake_at":"([^"]*)"');
    return new;
end $$;
drop trigger closing_line on outlast.sessions;
create trigger closing_line before insert or update of head, rest on outlast.sessions
for each row execute function outlast.read_closing_line();

-- A guarded call leaves its scope in the state that it had, and so changes no count.
create function outlast.move_counts() returns trigger language plpgsql as $$
begin
    perform outlast.add_to_count(agent, state, format, sum(change)) from (
        select agent, state, format, -1 as change from old_rows where is_root and state <> 'open'
        union all select agent, state, format, 1 from new_rows where is_root and state <> 'open'
    ) as changes group by agent, state, format having sum(change) <> 0;
    return null;
end $$;
drop trigger count_updates on outlast.sessions;
create trigger count_updates after update on outlast.sessions referencing old table as old_rows new table as new_rows
execute function outlast.move_counts();

-- Lists by creator. The store encodes `head` with `created_by` last, and a quotation mark inside a string is escaped.
-- A digest, since a name may be too long for an index.
create function outlast.creator_of(head bytea) returns bytea language sql immutable as $$
    select sha256(substring(head from nullif(position('"created_by":"' in head), 0)))
$$;
create index on outlast.sessions (outlast.creator_of(head), id) where is_root and outlast.creator_of(head) is not null;
