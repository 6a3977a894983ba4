"""`explain`, its report and its counts."""
