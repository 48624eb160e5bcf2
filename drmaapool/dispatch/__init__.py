"""Which worker runs which items next. No I/O, no threads and no clock of its own."""
