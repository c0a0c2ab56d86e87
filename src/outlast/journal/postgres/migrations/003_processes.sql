-- A lost lock is no proof of death: the process may only have lost its connection.

-- Each process that writes renews its row every second. Releases before this migration have no row.
create table outlast.processes (
    holder bigint primary key,
    machine text,  -- Processes with the same value can look each other up by `pid`.
    pid integer not null,
    grace interval not null,
    seen timestamptz not null default now(),
    dead boolean not null default false  -- Another process on its machine saw that it had ended.
);
create index on outlast.processes (machine) where not dead;

create view outlast.locked_holders as
select (classid::bigint << 32) | objid::bigint as holder from pg_locks where locktype = 'advisory' and objsubid = 1;

-- The processes that keep their trees: those with their lock, and those still within their grace. No process could
-- renew its row while the server was down, so a restart begins every grace again.
create or replace view outlast.holders as
select holder from outlast.locked_holders
union all
select holder from outlast.processes where not dead and greatest(seen, pg_postmaster_start_time()) + grace > now();

-- The processes that lost this tree without releasing it, since its root last had a closing line.
alter table outlast.trees add predecessors bigint[] not null default '{}';

-- The earlier release took these processes for dead, and nothing more can be learned of them.
update outlast.trees set holder = null where holder not in (select holder from outlast.locked_holders);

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
    -- A writer records its predecessors' unfinished calls before it writes a closing line.
    if tree.predecessors <> '{}' and exists (select from outlast.sessions where id = root and rest is not null) then
        tree.predecessors := '{}';
    end if;
    if tree.holder is not null then
        if token is null and (tree.holder = new_holder or tree.holder in (select holder from outlast.holders)) then
            return tree;
        end if;
        tree.predecessors := tree.predecessors || tree.holder;
        perform pg_notify('outlast', 'displaced ' || tree.epoch);
    end if;
    update outlast.trees
    set epoch = new_epoch, holder = new_holder, takeover = greatest(takeover, token), predecessors = tree.predecessors
    where id = root returning * into tree;
    return tree;
end $$;
