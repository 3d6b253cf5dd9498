"""What people read: tables in the terminal, a run's page, and a sweep's comparison. Nothing here decides a number."""
