nav: [interrupted-calls.md, guarantees.md, operations.md, annotated-journal.md, "*", glossary.md]
