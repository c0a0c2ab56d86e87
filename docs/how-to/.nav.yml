nav: [agents.md, "*"]
