"""Ways to run an artifact. Each module has `runner(target)`, as `runner.runner_for` describes."""
