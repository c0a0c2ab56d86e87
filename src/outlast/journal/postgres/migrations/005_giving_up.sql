-- The first release takes a newer format for damage, and its workers give up. Newer workers must find those sessions.

alter table outlast.sessions add given_up_format bigint not null default 1;  -- What the process that gave up could read.

create function outlast.note_who_gave_up() returns trigger language plpgsql as $$
begin
    new.given_up_format := coalesce(nullif(current_setting('outlast.format', true), ''), '1')::bigint;
    return new;
end $$;
create trigger who_gave_up before update of given_up on outlast.sessions
for each row when (new.given_up is distinct from old.given_up) execute function outlast.note_who_gave_up();

create index on outlast.sessions (agent) where given_up is not null and given_up_format = 1;
