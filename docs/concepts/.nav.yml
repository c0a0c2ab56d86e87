nav: [guarantees.md, interrupted-calls.md, glossary.md]
