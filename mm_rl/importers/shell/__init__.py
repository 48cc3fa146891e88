"""Working out which command a shell script would run, without running any."""
