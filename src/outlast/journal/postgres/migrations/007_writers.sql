-- Taking a tree, appending and releasing it. A guarded call does all that twice, so each is as few statements as can be.

-- The start of a call names its process, so a tree need not remember who lost it.
alter table outlast.trees drop predecessors;

-- The writer that released its tree with this append. If the reply is lost, nothing else shows that it was not displaced.
alter table outlast.chunks add released_by uuid;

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

create trigger commit_durably before update of epoch on outlast.trees
when (current_setting('synchronous_commit') = 'off') execute function outlast.commit_durably();

-- The caller has the tree if the epoch is the caller's. It also answers what a writer would ask next: whether there is
-- mail, and the size and last bytes of the root's journal. Those statements see what was committed during the wait.
drop function outlast.acquire;
create function outlast.acquire(
    root text, new_epoch uuid, new_holder bigint, token numeric,
    out epoch uuid, out holder bigint, out takeover numeric, out mail boolean, out size bigint, out tail bytea
) language plpgsql as $$
#variable_conflict use_column
declare
    tree outlast.trees;
    is_open boolean;
begin
    update outlast.trees set epoch = new_epoch, holder = new_holder
    where id = root and holder is null and token is null returning * into tree;
    if not found then
        insert into outlast.trees values (root) on conflict do nothing;
        select * into tree from outlast.trees where id = root for update;
        if tree.epoch is distinct from new_epoch and (token < tree.takeover) is not true and (
            tree.holder is null or token is not null
            or tree.holder <> new_holder and tree.holder not in (select holder from outlast.holders)
        ) then
            if tree.holder is not null then
                perform pg_notify('outlast', 'displaced ' || tree.epoch);
            end if;
            update outlast.trees set epoch = new_epoch, holder = new_holder, takeover = greatest(takeover, token)
            where id = root returning * into tree;
        end if;
    end if;
    epoch := tree.epoch;
    holder := tree.holder;
    takeover := tree.takeover;
    select coalesce(stop, 0), coalesce(substring(lines from greatest(1, length(lines) - 4095)), ''),
        exists (select from outlast.inbox where root_id = root),
        exists (select from outlast.sessions where id = root and state = 'open')
    into size, tail, mail, is_open
    from (select) as one left join (
        select stop, lines from outlast.chunks where session_id = root order by stop desc limit 1
    ) as last on true;
    if is_open and tree.epoch = new_epoch then
        perform outlast.note_crash(root);
    end if;
end $$;

-- Returns whether there is mail. A sender whose item comes later waits for the tree's row, and then finds it free.
create function outlast.release(root text, writer uuid) returns boolean language plpgsql as $$
begin
    update outlast.trees set epoch = null, holder = null where id = root and epoch = writer;
    return outlast.has_mail(root);
end $$;

-- Returns whether there is mail, or null if the writer was displaced. The row lock makes a takeover wait for it.
-- With a `new_reason` it also changes how the session is listed, and with a `new_root` the session is new.
drop function outlast.append(text, uuid, text, bigint, bytea);
drop function outlast.append;
create function outlast.append(
    root text, writer uuid, journal text, new_stop bigint, new_lines bytea,
    new_root text = null, new_head bytea = null, new_rest bytea = null, new_reason text = null,
    new_settled boolean = null, runnable boolean = false, releases boolean = false
) returns boolean language plpgsql as $$
declare
    mail boolean;
begin
    if releases then
        update outlast.trees set epoch = null, holder = null where id = root and epoch = writer;
        mail := outlast.has_mail(root);  -- After the lock, as in `release`.
    else
        select exists (select from outlast.inbox where root_id = root) into mail
        from outlast.trees where id = root and epoch = writer for share;
    end if;
    if not found then
        return (select mail from outlast.chunks where session_id = journal and stop = new_stop and released_by = writer);
    end if;
    insert into outlast.chunks (session_id, stop, lines, released_by)
    values (journal, new_stop, new_lines, case when releases then writer end) on conflict do nothing;
    if not found then  -- A second try: read back what the first left.
        if new_lines <> (select lines from outlast.chunks where session_id = journal and stop = new_stop) then
            raise 'the journal already holds other lines';
        end if;
        return mail;
    end if;
    if new_root is not null then
        insert into outlast.sessions (id, root_id, head, rest, reason, settled)
        values (journal, new_root, new_head, new_rest, new_reason, new_settled) on conflict do nothing;
        if not found and (select min(stop) <> max(stop) from outlast.chunks where session_id = journal) then
            raise 'the journal was made by another meanwhile';
        end if;
    elsif new_reason is not null then
        update outlast.sessions set rest = new_rest, reason = new_reason, settled = new_settled,
            given_up = case when new_reason = 'failed' then given_up end
        where id = journal;
    end if;
    -- Whether a failed run is tried again is for whoever ran it to say, or a refused key would wake it for ever.
    if runnable and journal = root and new_reason <> 'failed' then
        perform outlast.wake(root);
    end if;
    perform outlast.tell_followers(journal);
    return mail;
end $$;
