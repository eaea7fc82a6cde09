"""The sampler: one process for each leased card, which writes what `ledger.measurements` reads."""
