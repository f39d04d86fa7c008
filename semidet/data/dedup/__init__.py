"""Near-duplicate detection, and the audit for leaks between splits."""
