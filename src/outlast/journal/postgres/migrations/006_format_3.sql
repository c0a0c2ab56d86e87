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
