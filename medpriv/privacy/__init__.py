"""The privacy core: events, accounting, the ledger, secure randomness and the mechanism."""
