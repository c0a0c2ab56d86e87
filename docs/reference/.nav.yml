nav: [cli.md, errors.md, journal.md, Python API: api, "*"]
