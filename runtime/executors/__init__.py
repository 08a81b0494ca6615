"""The ways to run a checked call, one for each kind of device and driver."""
