"""Which model is called: verdicts, evidence, the ledger and outcomes."""
