title: Python API
nav: [outlast.md, "*"]
