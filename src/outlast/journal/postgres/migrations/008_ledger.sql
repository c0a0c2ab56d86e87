-- The ledger. `journal/ledger/rows.py` explains the columns. It is derived from the journals, and holds none of their text.

-- The journals that may have lines which the ledger has not read. One that is being written stays here.
create table outlast.unread (
    session_id text collate "C" primary key,
    urgency bigint,  -- Set if claims must read it. Each new reason changes it.
    read_size bigint not null default -1
);
create index on outlast.unread (session_id) where urgency is not null;
insert into outlast.unread select id, 0 from outlast.sessions;

create table outlast.bookmarks (
    session_id text collate "C" primary key,
    ending text,
    bookmark text not null,
    withholds_in text collate "C"
);
create index on outlast.bookmarks (withholds_in) where withholds_in is not null;

create table outlast.effects (
    id text collate "C" primary key,
    entry text not null,
    tool text collate "C" not null,
    root_id text collate "C" not null,
    session_id text collate "C",
    state text,
    at bigint,
    identity text collate "C",
    ended bigint,
    given text collate "C",
    validated text collate "C",
    doubted bigint,
    reserved boolean not null,
    retained_in text collate "C",
    expires bigint,
    words text
);
create index on outlast.effects (session_id) where session_id is not null;
create index on outlast.effects (at, id) where at is not null;
create index on outlast.effects (tool, at) where at is not null;
create index on outlast.effects (state, at) where at is not null;
create index on outlast.effects (identity, ended) where identity is not null;
create index on outlast.effects (given) where given is not null;
create index on outlast.effects (validated) where validated is not null;
create index on outlast.effects (doubted) where doubted is not null;
create index on outlast.effects (root_id) where reserved;
create index on outlast.effects (retained_in) where retained_in is not null;
create index on outlast.effects (expires) where expires is not null;
create index on outlast.effects using gin (string_to_array(words, ' ')) where words is not null;

create table outlast.charges (
    id text collate "C",
    counter text collate "C",
    tool text collate "C" not null,
    at bigint not null,
    amount bigint not null,
    primary key (id, counter)
);
create index on outlast.charges (counter, tool, at, id);

-- The sum of the charges after `since`.
create table outlast.totals (
    counter text collate "C",
    tool text collate "C",
    span bigint,
    since bigint not null,
    total numeric not null,
    primary key (counter, tool, span)
);

-- The open `effect` waits. One is `watched` unless its effect is known to stand as it says until that is next written.
create table outlast.holds (
    root_id text collate "C" not null,
    session_id text collate "C",
    call text,
    question text not null,
    effect text collate "C" not null,
    state text,
    watched boolean not null default true,
    primary key (session_id, call)
);
create index on outlast.holds (effect);
create index on outlast.holds (question);
create index on outlast.holds (session_id) where watched;

-- With a limit, the planner would rather hope to find them early in the table.
create function outlast.with_words(checksums text[], most integer)
returns setof text language sql stable set enable_seqscan = off as $$
    select id from outlast.effects where words is not null and string_to_array(words, ' ') @> checksums limit most
$$;

-- Which journals are unread

-- Wraps a call of `outlast.append`, or stands alone, and passes its answer on.
create function outlast.urge(mail boolean, journal text) returns boolean language plpgsql as $$
begin
    insert into outlast.unread select journal, (random() * 9e18)::bigint where mail is not null
    on conflict (session_id) do update set urgency = excluded.urgency;
    return mail;
end $$;

-- The first append of every writer updates `rest`. The row is locked, so that no reader removes it before the commit.
create function outlast.note_unread() returns trigger language plpgsql as $$
begin
    if tg_op = 'DELETE' then
        perform outlast.urge(true, old.id);
    else
        insert into outlast.unread values (new.id) on conflict (session_id) do update set urgency = null where false;
    end if;
    return null;
end $$;
create trigger unread after insert or delete or update of rest on outlast.sessions
for each row execute function outlast.note_unread();

-- Once a crashed tree has a new writer, nothing else shows that it has crashed. So `acquire` calls this.
create function outlast.note_crash(root text) returns void language plpgsql as $$
begin
    perform outlast.urge(true, id) from outlast.sessions where id = root or root_id = root and not is_root and state = 'open';
end $$;

-- Guarded calls run on after a closing line, which names their processes.
create index on outlast.sessions (id) where position('"running_in":' in rest) > 0;

create function outlast.size_of(journal text) returns bigint language sql stable as $$
    select coalesce(max(stop), 0) from outlast.chunks where session_id = journal
$$;

create view outlast.urgent as
with alive as materialized (select holder from outlast.holders)
select session_id, urgency from outlast.unread where urgency is not null
union select session_id, urgency from outlast.unread where outlast.size_of(session_id) <> read_size and session_id = any (array(
    with crashed as (
        select id from outlast.sessions where is_root and state = 'open' and not exists (
            select from outlast.trees where trees.id = sessions.id and holder in (select holder from alive)
        )
    )
    select id from crashed
    union all select id from outlast.sessions where not is_root and root_id = any (array(select id from crashed))
    union all select id from outlast.sessions where position('"running_in":' in rest) > 0 and exists (
        select from regexp_matches(encode(rest, 'escape'), '"(postgres-[0-9]+|file-[0-9a-f]+)"', 'g') as process
        where process[1] not in (select 'postgres-' || holder from alive)
    )
));

-- The journal has been read to its end since it had this size and urgency.
create function outlast.note_read(journal text, size bigint, old_urgency bigint) returns void language plpgsql as $$
begin
    set local synchronous_commit = off;
    perform from outlast.unread where session_id = journal and urgency is not distinct from old_urgency for update;
    if not found then
        return;
    end if;
    if outlast.size_of(journal) = size and not exists (  -- A writer whose grace is over may yet come back.
        select from outlast.sessions join outlast.trees on trees.id = root_id
        where sessions.id = journal and rest is null and holder is not null
            and not exists (select from outlast.processes where processes.holder = trees.holder and dead)
    ) then
        delete from outlast.unread where session_id = journal;
    else
        update outlast.unread set urgency = null, read_size = size where session_id = journal;
    end if;
end $$;

-- Whether this writer has gone. One whose grace is over may come back, so it loses the tree, as it could to any other.
create function outlast.fence(root text, writer uuid) returns boolean language plpgsql as $$
begin
    update outlast.trees set epoch = null, holder = null
    where id = root and epoch = writer and holder not in (select holder from outlast.holders);
    return not exists (select from outlast.trees where id = root and epoch = writer);
end $$;

-- Changes. `change` and `probe` are the JSON of the classes with those names.

create function outlast.changed_entries(change jsonb) returns setof text language plpgsql stable as $$
begin
    return query select key from jsonb_each_text(change->'seen_entries')
    where value is distinct from (select entry from outlast.effects where id = key);
end $$;

create function outlast.put_entries(change jsonb) returns void language plpgsql as $$
declare
    ids text[] := array(select jsonb_array_elements_text(change->'removed'));
    sums record;
begin
    if ids <> '{}' then
        delete from outlast.effects where id = any (ids);
        update outlast.holds set watched = true where effect = any (ids) and not watched;
        for sums in
            with gone as (delete from outlast.charges where id = any (ids) returning *)
            select counter, tool, span, sum(amount) as amount from gone join outlast.totals using (counter, tool)
            where at > since group by counter, tool, span
        loop
            update outlast.totals set total = total - sums.amount
            where (counter, tool, span) = (sums.counter, sums.tool, sums.span);
            delete from outlast.totals where (counter, tool, span) = (sums.counter, sums.tool, sums.span) and total = 0;
        end loop;
    end if;
    insert into outlast.effects select * from jsonb_populate_recordset(null::outlast.effects, change->'rows');
    for sums in
        with added as (
            insert into outlast.charges select c->>0, c->>1, c->>2, (c->>3)::bigint, (c->>4)::bigint
            from jsonb_array_elements(change->'charges') as c on conflict do nothing returning *
        )
        select counter, tool, span, sum(amount) as amount from added join outlast.totals using (counter, tool)
        where at > since group by counter, tool, span
    loop
        update outlast.totals set total = total + sums.amount
        where (counter, tool, span) = (sums.counter, sums.tool, sums.span);
    end loop;
end $$;

-- It takes the ledger's lock alone. It can be made again from the journals, so it does not wait for the disk.
create function outlast.save_change(change jsonb) returns boolean language plpgsql set enable_seqscan = off as $$
declare
    mark jsonb := change->'bookmark';
    journal text := mark->>0;
begin
    perform set_config('synchronous_commit', 'off', true);
    perform pg_advisory_xact_lock(hashtext('outlast ledger'), 0);
    if exists (select from outlast.changed_entries(change)) or exists (
        select from jsonb_each_text(change->'seen_bookmarks')
        where value is distinct from (select bookmark from outlast.bookmarks where session_id = key)
    ) then
        return false;
    end if;
    perform outlast.put_entries(change);
    update outlast.holds set watched = false from jsonb_array_elements(change->'quiet') as quiet
    where question = quiet->>0 and root_id = quiet->>1;
    if journal is not null then
        delete from outlast.bookmarks where session_id = journal;
        insert into outlast.bookmarks select journal, mark->>1, mark->>2, mark->>3 where mark->>2 is not null;
        delete from outlast.holds where session_id = journal and change->'ended_holds' ?| array[call, '*'];
        delete from outlast.holds
        where question = any (array(select jsonb_array_elements_text(change->'answered'))) and root_id = journal;
        insert into outlast.holds select h->>0, h->>1, h->>2, h->>3, h->>4, h->>5
        from jsonb_array_elements(change->'holds') as h on conflict do nothing;
    end if;
    return true;
end $$;

-- Moving a window costs only the charges that enter or leave it.
create function outlast.total_of(of_counter text, of_tool text, of_span bigint, new_since bigint)
returns numeric language plpgsql as $$
declare
    kept outlast.totals;
    part numeric;
begin
    select * into kept from outlast.totals where (counter, tool, span) = (of_counter, of_tool, of_span);
    kept.since := coalesce(kept.since, 1::bigint << 62);
    select coalesce(sum(amount), 0) into part from outlast.charges where counter = of_counter and tool = of_tool
        and at > least(new_since, kept.since) and at <= greatest(new_since, kept.since);
    kept.total := coalesce(kept.total, 0) + case when new_since < kept.since then part else -part end;
    if part <> 0 then
        insert into outlast.totals values (of_counter, of_tool, of_span, new_since, kept.total)
        on conflict (counter, tool, span) do update set since = excluded.since, total = excluded.total;
    end if;
    return kept.total;
end $$;

-- Returns the JSON of an `Answer`, or null if the writer was displaced. Claims share the ledger's lock, and each locks
-- its own identity, counters and entries. The commit is durable, as its writer can outlive a restart of the server.
create function outlast.claim(probe jsonb, change jsonb, writer uuid)
returns text language plpgsql set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    root text := probe->>'root_id';
    tools text[] := array(select jsonb_array_elements_text(probe->'tools'));
    alike text[] := array(select jsonb_array_elements_text(probe->'alike'));
    wanted text := probe->>'identity';
    own_tree boolean := probe->'own_tree';
    series text := probe->>'series';
    done_since bigint := probe->>'done_since';
    still_open constant bigint := 1::bigint << 62;
    unseen jsonb;
    excess jsonb := '{}';
    bound record;
    total numeric;
begin
    if writer is not null then
        perform from outlast.trees where id = root and epoch = writer for share;
        if not found then
            return null;
        end if;
    end if;
    if jsonb_array_length(change->'removed') > 0 then  -- The charges that it replaces may be on any counter.
        perform pg_advisory_xact_lock(hashtext('outlast ledger'), 0);
    else
        perform pg_advisory_xact_lock_shared(hashtext('outlast ledger'), 0);
        perform pg_advisory_xact_lock(hashtext('outlast claim'), key) from (
            select distinct hashtext(name) as key from (
                select wanted union all select jsonb_object_keys(change->'seen_entries')
                union all select each->>0 from jsonb_array_elements(probe->'windows') as each
                union all select each->>1 from jsonb_array_elements(change->'charges') as each
            ) as names (name) where name is not null order by 1
        ) as keys;
    end if;
    select jsonb_agg(id) into unseen from (
        select id from (
            select id from outlast.effects where (given = any (alike) or validated = any (alike))
                and doubted + 0 > (probe->>'doubted_since')::bigint and root_id <> root
            union all select id from outlast.effects
            where identity = wanted and ended = still_open and tool || '' = any (tools) and (own_tree or root_id <> root)
            union all select newest.id from (values (false), (true)) as side (is_own), lateral (
                select id from outlast.effects where (own_tree or not is_own)
                    and identity = wanted and ended > done_since and ended < still_open and tool || '' = any (tools)
                    and (root_id = root) = is_own and not coalesce(starts_with(root_id, series), false)
                order by ended desc limit 1
            ) as newest
        ) as candidates where not change->'seen_entries' ? id
        union all select outlast.changed_entries(change)
    ) as found_ids;
    if unseen is not null then
        return jsonb_build_array(unseen, excess);
    end if;
    for bound in select value, ordinality from jsonb_array_elements(probe->'windows') with ordinality loop
        select sum(outlast.total_of(bound.value->>0, tool, (bound.value->>1)::bigint, (bound.value->>2)::bigint))
        into total from unnest(tools) as tool;
        if total > (bound.value->>3)::numeric then
            excess := excess || jsonb_build_object(bound.ordinality - 1, total - (bound.value->>3)::numeric);
        end if;
    end loop;
    if writer is not null and excess = '{}' then
        perform outlast.put_entries(change);
    end if;
    return jsonb_build_array('[]'::jsonb, excess);
end $$;
