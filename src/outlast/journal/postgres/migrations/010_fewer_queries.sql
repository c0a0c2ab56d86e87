-- A guarded call takes and releases its tree twice, so each of those also answers what a writer would ask next.
-- They are functions because each statement in one sees what was committed while the one before waited for its lock.

-- With whether there is mail, and the size and last bytes of the root's journal.
create function outlast.acquire_and_look(
    root text, new_epoch uuid, new_holder bigint, token numeric,
    out epoch uuid, out holder bigint, out takeover numeric, out mail boolean, out size bigint, out tail bytea
) language plpgsql as $$
declare
    tree outlast.trees := outlast.acquire(root, new_epoch, new_holder, token);
begin
    select stop, substring(lines from greatest(1, length(lines) - 4095)) into size, tail
    from outlast.chunks where session_id = root order by stop desc limit 1;
    epoch := tree.epoch;
    holder := tree.holder;
    takeover := tree.takeover;
    mail := outlast.has_mail(root);
    size := coalesce(size, 0);
    tail := coalesce(tail, '');
end $$;

-- Returns whether there is mail. A sender whose item comes later waits for the tree's row, and then finds it free.
create function outlast.release(root text, writer uuid) returns boolean language plpgsql as $$
begin
    update outlast.trees set epoch = null, holder = null where id = root and epoch = writer;
    return outlast.has_mail(root);
end $$;
