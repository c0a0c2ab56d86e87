"""Pure logic: the fold of a journal, and every decision made from it. No I/O, clock or asyncio."""
