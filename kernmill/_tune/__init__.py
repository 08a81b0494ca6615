"""`kernmill tune` and `kernmill bench`: inputs for calls, timers, and the machine's ceilings."""
