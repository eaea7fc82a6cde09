"""Jobs as commands see them from outside: find, follow, cancel and kill them by the ledger."""
