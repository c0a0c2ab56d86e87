nav: [guarantees.md, interrupted-calls.md, annotated-journal.md, glossary.md]
