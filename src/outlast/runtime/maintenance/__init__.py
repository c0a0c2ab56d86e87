"""Work on a whole session: rewind, fork, import, move and salvage."""
