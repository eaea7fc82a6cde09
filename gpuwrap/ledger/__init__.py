"""The ledger: the node's shared records of who holds which card and who waits.

It is a folder that every user can write to. docs/development.md lists its files.
"""
