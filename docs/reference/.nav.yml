nav: [cli.md, errors.md, journal.md, api, "*"]
