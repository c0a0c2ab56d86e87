-- Each function is one round trip and one commit, and may be called again if its reply is lost.
-- Whatever holds a user's text is bytea, since text and jsonb refuse NUL.

-- `identity` tells this database from the others that a fleet may serve.
create table outlast.version as select 1 as number, left(gen_random_uuid()::text, 8) as identity;

-- One row for each append. `stop` is the byte offset of its end.
create table outlast.chunks (
    session_id text collate "C",
    stop bigint,
    written timestamptz not null default now(),
    lines bytea not null,
    primary key (session_id, stop)
);

create function outlast.agent_of(head bytea) returns text language sql immutable as $$
    select substring(encode(head, 'escape') from '"agent":"([^"]*)"')
$$;

-- What a list needs, taken from a journal's first and last lines. `reason` is 'open' while `rest` is null.
create table outlast.sessions (
    id text collate "C" primary key,
    root_id text collate "C" not null,
    is_root boolean generated always as (id = root_id) stored,
    head bytea,
    agent text generated always as (outlast.agent_of(head)) stored,
    rest bytea,
    given_up bytea,  -- Why the fleet has stopped trying, until the next wake-up.
    reason text not null default 'open',
    settled boolean not null default false,  -- Its last line says that it needs neither a writer nor a person.
    state text not null generated always as (case when head is null then 'damaged' else reason end) stored
);
create index on outlast.sessions (state, id) where is_root;
create index on outlast.sessions (id) where is_root and (head is null or not settled);

-- Who may write a root and its children. `epoch` names one writer and `holder` its process.
create table outlast.trees (
    id text collate "C" primary key,
    epoch uuid,
    holder bigint,
    takeover numeric
);
create index on outlast.trees (holder) where holder is not null;

create table outlast.inbox (
    root_id text collate "C",
    position bigint generated always as identity,
    nonce uuid not null unique,
    claim bytea,
    item bytea not null,
    posted timestamptz not null default now(),
    primary key (root_id, position)
);
create index on outlast.inbox using hash (claim);

-- Roots that have mail but no first line, as when their maker died. Nothing says whose agent's they are.
create view outlast.unmade as
select root_id as id, max(posted) as posted from outlast.inbox
where not exists (select from outlast.sessions where id = inbox.root_id) group by root_id;

-- The roots that a fleet has yet to wake. Each new reason to wake one changes its `version`.
create table outlast.outbox (
    root_id text collate "C" primary key,
    version bigint generated always as identity unique
);

-- Each live process holds an advisory lock whose key is its `holder`.
create view outlast.holders as
select (classid::bigint << 32) | objid::bigint as holder from pg_locks where locktype = 'advisory' and objsubid = 1;

create function outlast.has_mail(root text) returns boolean language plpgsql stable as $$
begin
    return exists (select from outlast.inbox where root_id = root);
end $$;

create function outlast.wake(root text) returns void language sql as $$
    update outlast.sessions set given_up = null where id = root and given_up is not null;
    insert into outlast.outbox values (root) on conflict (root_id) do update set version = default;
    select pg_notify('outlast', 'outbox');
$$;

-- NOTIFY makes commits queue, so it is sent only if a follower shows itself by sharing this lock.
create function outlast.tell_followers(journal text) returns void language plpgsql as $$
begin
    if not pg_try_advisory_xact_lock(hashtext('outlast'), hashtext(journal)) then
        perform pg_notify('outlast', 'grew ' || journal);
    end if;
end $$;

-- Returns the tree's row as it is afterwards: the caller has it if the epoch is the caller's.
create function outlast.acquire(root text, new_epoch uuid, new_holder bigint, token numeric)
returns outlast.trees language plpgsql as $$
declare
    tree outlast.trees;
begin
    insert into outlast.trees values (root) on conflict do nothing;
    select * into tree from outlast.trees where id = root for update;
    if tree.epoch = new_epoch or token < tree.takeover then
        return tree;
    end if;
    if tree.holder is not null then
        if token is null and (tree.holder = new_holder or tree.holder in (select holder from outlast.holders)) then
            return tree;
        end if;
        perform pg_notify('outlast', 'displaced ' || tree.epoch);
    end if;
    update outlast.trees set epoch = new_epoch, holder = new_holder, takeover = greatest(takeover, token)
    where id = root returning * into tree;
    return tree;
end $$;

-- Returns whether there is mail, or null if the writer was displaced. The row lock makes a takeover wait for it.
create function outlast.append(root text, writer uuid, journal text, new_stop bigint, new_lines bytea)
returns boolean language plpgsql as $$
declare
    mail boolean;
begin
    select exists (select from outlast.inbox where root_id = root) into mail
    from outlast.trees where id = root and epoch = writer for share;
    if not found then
        return null;
    end if;
    insert into outlast.chunks (session_id, stop, lines) values (journal, new_stop, new_lines) on conflict do nothing;
    if not found then  -- A second try: read back what the first left.
        if new_lines <> (select lines from outlast.chunks where session_id = journal and stop = new_stop) then
            raise 'the journal already holds other lines';
        end if;
    end if;
    perform outlast.tell_followers(journal);
    return mail;
end $$;

-- An append that also changes how the session is listed. With a null `new_root`, the session is not new.
create function outlast.append(
    root text, writer uuid, journal text, new_stop bigint, new_lines bytea,
    new_root text, new_head bytea, new_rest bytea, new_reason text, new_settled boolean, runnable boolean
) returns boolean language plpgsql as $$
declare
    repeated boolean := exists (select from outlast.chunks where session_id = journal and stop = new_stop);
    mail boolean := outlast.append(root, writer, journal, new_stop, new_lines);
begin
    if mail is null or repeated then
        return mail;
    end if;
    if new_root is null then
        update outlast.sessions set rest = new_rest, reason = new_reason, settled = new_settled,
            given_up = case when new_reason = 'failed' then given_up end
        where id = journal;
    else
        insert into outlast.sessions (id, root_id, head, rest, reason, settled)
        values (journal, new_root, new_head, new_rest, new_reason, new_settled) on conflict do nothing;
        -- A lone chunk is this one, from a first try that committed a moment ago.
        if not found and (select min(stop) <> max(stop) from outlast.chunks where session_id = journal) then
            raise 'the journal was made by another meanwhile';
        end if;
    end if;
    -- Whether a failed run is tried again is for whoever ran it to say, or a refused key would wake it for ever.
    if runnable and journal = root and new_reason <> 'failed' then
        perform outlast.wake(root);
    end if;
    return mail;
end $$;

-- Returns the item that already has the claim, if any.
create function outlast.post(root text, new_nonce uuid, new_claim bytea, new_item bytea)
returns bytea language plpgsql as $$
declare
    earlier outlast.inbox;
begin
    -- This locks the root's outbox row until the commit, so that positions are in commit order.
    perform outlast.wake(root);
    select * into earlier from outlast.inbox where root_id = root and (nonce = new_nonce or claim = new_claim);
    if found then
        return case when earlier.nonce <> new_nonce then earlier.item end;
    end if;
    insert into outlast.inbox (root_id, nonce, claim, item) values (root, new_nonce, new_claim, new_item);
    perform pg_notify('outlast', 'mail ' || root);
    return null;
end $$;

-- Returns whether mail is left, or null if the writer was displaced.
create function outlast.clear_mail(root text, writer uuid, items bytea[]) returns boolean language plpgsql as $$
begin
    perform from outlast.trees where id = root and epoch = writer for share;
    if not found then
        return null;
    end if;
    delete from outlast.inbox where root_id = root and item = any (items) and position in (
        select position from outlast.inbox where root_id = root order by position limit cardinality(items)
    );
    return outlast.has_mail(root);
end $$;
