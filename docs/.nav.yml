# Each folder lists its own pages, in the order of their file names unless it has a .nav.yml too.
nav:
  - index.md
  - tutorial.md
  - Concepts: concepts
  - How-to guides: how-to
  - Reference: reference
  - Internals: internals
