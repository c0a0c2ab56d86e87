"""Work on a whole session: rewind, fork, import, move, delete and salvage."""
