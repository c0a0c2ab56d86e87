"""The ledger's part of a `Store`, the same for both built-in ones. Each brings its own `Tables`."""
