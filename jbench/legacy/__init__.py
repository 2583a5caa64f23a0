"""Reports of versions 1 and 2. These files are imported only on meeting such a report. Change none of their numbers."""
