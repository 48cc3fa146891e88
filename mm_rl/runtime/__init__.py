"""Loading and running users' `file.py:function` in child processes. Internal."""
