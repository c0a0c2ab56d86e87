"""The ledger is one record of effects for a whole store. These are its questions and answers."""
