"""The Python end of `nearlight eval`'s child process. It only calls; the harness checks and times."""
