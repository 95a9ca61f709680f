"""Reading a sweep's record: summaries, verdicts, reports and the winner."""
