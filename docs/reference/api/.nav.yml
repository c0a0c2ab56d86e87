nav: [outlast.md, "*"]
