-- Lists by creator. The store encodes `head` with `created_by` last, and a quotation mark inside a string is escaped.
-- A digest, since a name may be too long for an index.
create function outlast.creator_of(head bytea) returns bytea language sql immutable as $$
    select sha256(substring(head from nullif(position('"created_by":"' in head), 0)))
$$;
create index on outlast.sessions (outlast.creator_of(head), id) where is_root and outlast.creator_of(head) is not null;

-- The start of a call names its process, so a tree need not remember who lost it.
alter table outlast.trees drop predecessors;

-- Returns the tree's row as it is afterwards: the caller has it if the epoch is the caller's.
create or replace function outlast.acquire(root text, new_epoch uuid, new_holder bigint, token numeric)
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
