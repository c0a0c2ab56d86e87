-- What the store acknowledges is on disk, even where the server's default, or another client of a pooler, has turned
-- `synchronous_commit` off. The setting is for one transaction, so that it reaches nobody else.
create function outlast.commit_durably() returns trigger language plpgsql as $$
begin
    set local synchronous_commit = on;
    return null;
end $$;

create trigger commit_durably before insert on outlast.chunks
when (current_setting('synchronous_commit') = 'off') execute function outlast.commit_durably();

create trigger commit_durably before insert on outlast.inbox
when (current_setting('synchronous_commit') = 'off') execute function outlast.commit_durably();

create trigger commit_durably before insert on outlast.blobs
when (current_setting('synchronous_commit') = 'off') execute function outlast.commit_durably();

create trigger commit_durably before insert on outlast.trees
when (current_setting('synchronous_commit') = 'off') execute function outlast.commit_durably();

-- This no longer asks a connection's setting which format its release reads. A newer format comes with a migration.
create or replace function outlast.read_closing_line() returns trigger language plpgsql as $$
begin
    if new.reason = 'damaged' and new.format > 3 then  -- It is only too new to read.
        new.rest := old.rest;
        new.reason := old.reason;
        new.settled := old.settled;
    end if;
    new.updated := now();
    new.runnable := coalesce(position('"runnable":true' in new.rest) > 0, false);
    new.wake_at := substring(encode(new.rest, 'escape') from '"wake_at":"([^"]*)"');
    return new;
end $$;
