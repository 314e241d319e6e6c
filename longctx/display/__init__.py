"""What people see: messages and progress on stderr, results on stdout, and plots."""
