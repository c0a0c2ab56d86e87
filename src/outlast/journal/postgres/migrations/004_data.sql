-- Snapshots, blobs and deletion. A tombstone is a session whose `reason` is 'deleted'.

create table outlast.snapshots (
    root_id text collate "C",
    session_id text collate "C",
    data bytea not null,
    primary key (root_id, session_id)
);

create table outlast.blobs (
    root_id text collate "C",
    name text collate "C",
    data bytea not null,
    primary key (root_id, name)
);

create index on outlast.sessions (root_id) where not is_root;

-- A deletion takes this lock alone, so whatever is added to a root is either removed by it or refused after it.
create function outlast.refuse_if_deleted() returns trigger language plpgsql as $$
begin
    perform pg_advisory_xact_lock_shared(hashtext('outlast deletion'), hashtext(new.root_id));
    if exists (select from outlast.sessions where id = new.root_id and reason = 'deleted') then
        raise 'session % was deleted', new.root_id using errcode = 'object_not_in_prerequisite_state';
    end if;
    return new;
end $$;
create trigger not_deleted before insert on outlast.inbox for each row execute function outlast.refuse_if_deleted();
create trigger not_deleted before insert on outlast.blobs for each row execute function outlast.refuse_if_deleted();
create trigger not_deleted before insert on outlast.snapshots for each row execute function outlast.refuse_if_deleted();

-- Returns false if the journal no longer has `size` bytes or has mail, or null if the writer was displaced.
create function outlast.delete_tree(
    root text, writer uuid, size bigint, tombstone bytea, new_head bytea, new_rest bytea
) returns boolean language plpgsql as $$
begin
    perform from outlast.trees where id = root and epoch = writer for share;
    if not found then
        return null;
    end if;
    if not exists (select from outlast.sessions where id = root and reason = 'deleted') then
        if size <> (select coalesce(max(stop), 0) from outlast.chunks where session_id = root) then
            return false;
        end if;
        perform outlast.wake(root);  -- For the locks that a sender takes first, which must come in the same order.
        if size is not null and outlast.has_mail(root)
            and not exists (select from outlast.sessions where id = root and reason = 'ended') then
            return false;
        end if;
        perform pg_advisory_xact_lock(hashtext('outlast deletion'), hashtext(root));
        delete from outlast.chunks where session_id = root;
        delete from outlast.sessions where id = root;
        insert into outlast.chunks values (root, length(tombstone), default, tombstone);
        insert into outlast.sessions (id, root_id, head, rest, reason, settled)
        values (root, root, new_head, new_rest, 'deleted', true);
        perform outlast.tell_followers(root);
    end if;
    with children as (delete from outlast.sessions where root_id = root and not is_root returning id)
    delete from outlast.chunks where session_id in (select id from children);
    delete from outlast.inbox where root_id = root;
    delete from outlast.outbox where root_id = root;
    delete from outlast.blobs where root_id = root;
    delete from outlast.snapshots where root_id = root;
    return true;
end $$;
